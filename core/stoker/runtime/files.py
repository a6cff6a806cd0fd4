"""The one place where users' files become text."""

import gzip
import io
import json
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from stoker.errors import StokerError, first_line


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open UTF-8, -16 or -32 text, gzipped or not, with any line ending. `-` is stdin."""
    try:
        with (
            open(sys.stdin.fileno(), "rb", closefd=False)
            if path == Path("-")
            else path.open("rb") as file
        ):
            source = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            with io.TextIOWrapper(source, json.detect_encoding(source.peek(4)[:4])) as text:
                yield text
    except UnicodeError:
        raise StokerError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise StokerError(f"cannot read {path}: {reason}") from None


def read_text(path: Path) -> str:
    with open_text(path) as text:
        return text.read()


def read_jsonl(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each object with its line number."""
    with open_text(path) as text:
        for number, line in enumerate(text, 1):
            # Files joined with `cat` keep a byte-order mark in front of each part.
            if not (line := line.lstrip("\ufeff").strip()):
                continue
            try:
                row = json.loads(line)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", None) or first_line(error)
                raise StokerError(
                    f"{path}, line {number}: {reason}; expected one JSON object on each line"
                ) from None
            if not isinstance(row, dict):
                raise StokerError(f"{path}, line {number}: expected a JSON object")
            yield number, row
