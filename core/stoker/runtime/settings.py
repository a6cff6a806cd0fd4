"""What the commands' settings share. Flags, variables and the reference are made from fields."""

from collections.abc import Iterable
from dataclasses import field
from typing import Any
from urllib.parse import urlsplit

from stoker.errors import StokerError


def flag(default: Any, text: str, metavar: str, *, least: float = 0, most: float = 2**63) -> Any:
    about = {"help": text, "metavar": metavar, "range": (least, most)}
    return field(default=default, metadata=about, repr=metavar not in ("KEY", "URL"))


def check_logging(level: str, log_format: str) -> None:
    if log_format.lower() not in ("text", "json"):
        raise StokerError(f"--log-format is text or json, not {log_format!r}")
    if level.lower() not in ("debug", "info", "warn", "warning", "error"):
        raise StokerError(f"--log-level is debug, info, warn or error, not {level!r}")


def check_keys(*keys: str | None) -> None:
    for key in filter(None, keys):
        if not (key.isascii() and key.isprintable()) or key != key.strip():
            raise StokerError("a key must be printable ASCII, with no space at either end")


def worker_names(urls: Iterable[str]) -> list[str]:
    """Homes are hashed from these, so routers and warming must spell them alike."""
    return list(dict.fromkeys(url.rstrip("/") for url in urls))


def check_worker_url(url: str) -> None:
    if "@" in url:
        raise StokerError("a worker URL cannot hold a password: give --api-key")
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not url.isascii() or parts.query or parts.fragment:
        raise StokerError(f"a worker URL has the form http://HOST:PORT, which {url!r} has not")
