"""Compile the endpoint picker's messages."""

import subprocess
import sys
import tempfile
from pathlib import Path

_SOURCE = Path("stoker_router/picker/protocol.proto")


def compiled(root: Path) -> dict[str, str]:
    """The module and its types, by their paths from `root`."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-I.", f"--python_out={folder}", f"--pyi_out={folder}"]
        command = [sys.executable, "-m", "grpc_tools.protoc", *flags, str(_SOURCE)]
        subprocess.run(command, cwd=root / "router", check=True)
        texts = {file.name: file.read_text() for file in Path(folder, _SOURCE.parent).iterdir()}
    # Its types leave the parameters of `Mapping` out.
    texts["protocol_pb2.pyi"] = f"# mypy: disable-error-code=type-arg\n{texts['protocol_pb2.pyi']}"
    return {f"router/{_SOURCE.parent}/{name}": text for name, text in texts.items()}
