"""Other projects' programs, each in a Python environment of its own that is made on first use."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from stoker.errors import StokerError


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stoker")


def install(package: str, version: str, only_with: Sequence[str] = ()) -> Path:
    """Returns the environment's interpreter. `only_with` replaces the package's dependencies."""
    folder = cache_folder() / "peers" / f"{package}-{version}"
    python, ready = folder / "bin/python", folder / ".ready"
    if not ready.exists():
        print(f"Installing {package} {version} in {folder}", file=sys.stderr)
        pip, wanted = [str(python), "-m", "pip", "install", "-qq"], f"{package}=={version}"
        for command in (
            [sys.executable, "-m", "venv", str(folder)],
            [*pip, *(only_with or [wanted])],
            *([[*pip, "--no-deps", wanted]] if only_with else []),
        ):
            if subprocess.run(command, check=False).returncode:
                raise StokerError(f"cannot install {package}; leave it out with --contenders")
        ready.touch()
    return python
