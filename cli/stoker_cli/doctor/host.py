"""On a machine with an NVIDIA GPU: the driver, and whether containers can use it."""

import os
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from stoker.runtime.checks import Check, Level

#: SGLang 0.5.23 is built for CUDA 13.
_OLDEST_DRIVER = 580
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_HOST = "This machine"


def check_host(root: Path = Path("/")) -> list[Check]:
    """A container sees its host's devices but not its programs, so there it checks nothing."""
    is_container = "KUBERNETES_SERVICE_HOST" in os.environ or (root / ".dockerenv").exists()
    if is_container or not (_has_gpu(root) or shutil.which("nvidia-smi")):
        return []
    return [_driver(), _runtime()]


def _has_gpu(root: Path) -> bool:
    for device in root.glob("sys/bus/pci/devices/*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
            if vendor == _NVIDIA and kind.startswith(_DISPLAY_CLASS):
                return True
    return False


def _driver() -> Check:
    said = _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    fix = f"Install NVIDIA's driver {_OLDEST_DRIVER} or newer, and restart the machine."
    if not (version := re.match(r"(\d+)\.[\d.]+", said or "")):
        return Check(Level.ERROR, "driver", _HOST, "has no working GPU driver", fix)
    if int(version[1]) < _OLDEST_DRIVER:
        finding = f"has the driver {version[0]}, which is too old for CUDA 13"
        return Check(Level.ERROR, "driver", _HOST, finding, fix)
    return Check(Level.OK, "driver", _HOST, f"has the driver {version[0]}")


def _runtime() -> Check:
    configure = "Run `nvidia-ctk runtime configure --runtime=docker`, and restart Docker."
    if not shutil.which("nvidia-ctk") and not shutil.which("nvidia-container-runtime"):
        level = Level.ERROR if shutil.which("docker") else Level.WARNING
        fix = f"To run engines in containers, install the NVIDIA Container Toolkit. {configure}"
        return Check(level, "runtime", _HOST, "has no GPU runtime for containers", fix)
    if shutil.which("docker"):
        runtimes = _output("docker", "info", "--format", "{{json .Runtimes}}")
        if runtimes is None:
            fix = "Start Docker, or run this as a user who may use it."
            return Check(Level.WARNING, "runtime", _HOST, "has a Docker that does not answer", fix)
        if '"nvidia"' not in runtimes:
            finding = "has a Docker that does not know the GPU runtime"
            return Check(Level.ERROR, "runtime", _HOST, finding, configure)
    return Check(Level.OK, "runtime", _HOST, "has the GPU runtime for containers")


def _output(*command: str) -> str | None:
    try:
        return subprocess.run(command, capture_output=True, check=True, timeout=20).stdout.decode()
    except (OSError, subprocess.SubprocessError, UnicodeError):
        return None
