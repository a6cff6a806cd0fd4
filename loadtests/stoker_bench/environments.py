"""Other projects' programs, each in a Python environment of its own that is made on first use."""

import os
import subprocess
import sys
from pathlib import Path

from stoker.errors import StokerError


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stoker")


def install(package: str, version: str) -> Path:
    """Returns the environment's interpreter."""
    folder = cache_folder() / "peers" / f"{package}-{version}"
    python, ready = folder / "bin/python", folder / ".ready"
    if not ready.exists():
        print(f"Installing {package} {version} in {folder}", file=sys.stderr)
        for command in (
            [sys.executable, "-m", "venv", str(folder)],
            [str(python), "-m", "pip", "install", "-qq", f"{package}=={version}"],
        ):
            if subprocess.run(command, check=False).returncode:
                raise StokerError(f"cannot install {package}; leave it out with --contenders")
        ready.touch()
    return python
