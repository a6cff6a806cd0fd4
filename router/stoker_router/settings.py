"""The router's settings. The command's flags, variables and reference page are made from these."""

from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from stoker.errors import StokerError
from stoker.placement.choice import Policy
from stoker.placement.index import DEFAULT_MAX_BLOCKS
from stoker.schemas.text import MAX_BYTES


def _flag(default: Any, text: str, metavar: str, *, least: float = 0, most: float = 2**63) -> Any:
    about = {"help": text, "metavar": metavar, "range": (least, most)}
    return field(default=default, metadata=about, repr=metavar not in ("KEY", "URL"))


@dataclass(frozen=True, slots=True)
class Settings:
    host: str = _flag("127.0.0.1", "address for both ports", "HOST")
    port: int = _flag(30000, "client port", "PORT", most=65535)
    prometheus_port: int = _flag(29000, "admin port: metrics and probes", "PORT", most=65535)
    worker_urls: tuple[str, ...] = _flag((), "the SGLang servers", "URL")
    tokenizer_path: tuple[str, ...] = _flag(
        (), "folder or Hub id; by default what the replicas report", "[MODEL=]PATH"
    )
    chat_template: tuple[str, ...] = _flag(
        (), "Jinja file; by default what the replicas report", "[MODEL=]FILE"
    )
    policy: Policy = _flag(  # noqa: RUF009
        Policy.PREFIX, "prefix (or cache_aware), round_robin or least_load", "POLICY"
    )
    redis_url: str | None = _flag(
        None, "keep the registry there, and share load and placements", "URL"
    )
    schemas_dir: str | None = _flag(
        None,
        "keep the registry in this folder; without Redis, ~/.local/share/stoker/registry",
        "DIR",
    )
    registered_schemas_only: bool = _flag(
        False, "refuse inline schemas that are not registered", ""
    )
    xgrammar_python: str | None = _flag(
        None, "tries each new schema; by default this Python, if it has xgrammar", "PROGRAM"
    )
    api_key: str | None = _flag(
        None, "sent to the engines; clients need it too, unless they have their own", "KEY"
    )
    client_key: tuple[str, ...] = _flag((), "keys that clients may use", "KEY")
    admin_token: str | None = _flag(None, "for registry writes; needed off loopback", "KEY")
    max_schema_size: int = _flag(
        MAX_BYTES, "largest schema or prefix", "BYTES", least=1, most=8 * 2**20
    )
    max_payload_size: int = _flag(64 * 2**20, "largest request body", "BYTES", least=1)
    max_index_blocks: int = _flag(
        DEFAULT_MAX_BLOCKS, "cap on each model's cache index, about 200 bytes a block", "N", least=1
    )
    retry_max_retries: int = _flag(2, "other replicas to try before any output", "N")
    request_timeout_secs: float = _flag(
        1800.0, "longest wait for the first output or a whole answer", "SECONDS", least=0.01
    )
    idle_timeout_secs: float = _flag(
        300.0, "longest silence in a stream that has begun", "SECONDS", least=0.01
    )
    stall_timeout_secs: float = _flag(
        30.0, "test a replica that has work and shows no progress this long", "SECONDS", least=0.01
    )
    health_check_interval_secs: float = _flag(
        1.0, "how often to read readiness and load", "SECONDS", least=0.01
    )
    health_check_timeout_secs: float = _flag(5.0, "limit on each such read", "SECONDS", least=0.01)
    shutdown_delay_secs: float = _flag(5.0, "keep taking requests after SIGTERM", "SECONDS")
    shutdown_grace_period_secs: float = _flag(180.0, "then wait for open requests", "SECONDS")
    log_level: str = _flag("info", "debug, info, warn or error", "LEVEL")

    def __post_init__(self) -> None:
        if not self.worker_urls:
            raise StokerError("no workers: give --worker-urls")
        for url in self.worker_urls:
            _check_worker_url(url)
        if self.log_level.lower() not in ("debug", "info", "warn", "warning", "error"):
            raise StokerError(f"--log-level is debug, info, warn or error, not {self.log_level!r}")
        for key in filter(None, (self.api_key, self.admin_token, *self.client_key)):
            if not (key.isascii() and key.isprintable()) or key != key.strip():
                raise StokerError("a key must be printable ASCII, with no space at either end")


def by_model(values: tuple[str, ...]) -> dict[str | None, str]:
    """Split `MODEL=VALUE` words. A bare value is for every other model, and goes under None."""
    pairs = (value.rpartition("=") for value in values)
    return {model or None: value for model, _, value in pairs}


def _check_worker_url(url: str) -> None:
    if "@" in url:
        raise StokerError("a worker URL cannot hold a password: give --api-key")
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not url.isascii() or parts.query or parts.fragment:
        raise StokerError(f"a worker URL has the form http://HOST:PORT, which {url!r} has not")
