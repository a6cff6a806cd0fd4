"""What this host lacks for a tier of tests. Only such a lack may skip a tier."""

import os
import platform
import shutil
import sys


def engine_lacks() -> str | None:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "SGLang on a CPU needs x86-64 Linux"
    if not (sys.version_info[:2] == (3, 11) or shutil.which("python3.11")):
        return "SGLang on a CPU needs Python 3.11"
    return None


def cluster_lacks() -> str | None:
    if lack := engine_lacks():
        return lack
    is_debian_12 = platform.freedesktop_os_release().get("VERSION_CODENAME") == "bookworm"
    if os.geteuid() or not is_debian_12 or not shutil.which("micromamba"):
        return "the test cluster needs root, Debian 12 and micromamba"
    return None
