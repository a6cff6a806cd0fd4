"""Read a launch line that was written for sglang-router 0.3.2.

A flag that `stoker router` lacks is rewritten, dropped with a note, or refused with what to do
instead. Values are never quoted back, since some are passwords.
"""

from collections.abc import Sequence
from typing import NamedTuple

from stoker.errors import StokerError


class Translation(NamedTuple):
    """The words for `stoker router`, and what to tell the user of the rest."""

    words: list[str]
    notes: list[str]


def _by_flag(reasons: dict[str, str]) -> dict[str, str]:
    return {flag: reason for flags, reason in reasons.items() for flag in flags.split()}


#: Each is there to keep someone out, to bound them, or to keep a record. None may be dropped.
SECURITY = _by_flag({
    "--tls-cert-path --tls-key-path": "end TLS at an ingress or a load balancer",
    "--client-cert-path --client-key-path":
        "let a service mesh do mutual TLS to the workers, or give them --api-key",
    "--ca-cert-paths": "put the certificates in one file, and name it in SSL_CERT_FILE",
    "--control-plane-api-keys": "give --admin-token",
    "--jwt-issuer --jwt-audience --jwt-jwks-uri --jwt-role-mapping":
        "give --admin-token, and check JWTs in a proxy before the admin port",
    "--control-plane-audit-enabled": "log requests in a proxy before the admin port",
    "--rate-limit-tokens-per-second": "set each tenant's requests_per_minute in --keys-file",
})  # fmt: skip
_NO_HISTORY = "the router stores no conversations; start the engines with --enable-response-store"
_REFUSED = SECURITY | _by_flag({
    "--mcp-config-path": "call MCP tools from the client",
    "--oracle-wallet-path --oracle-tns-alias --oracle-connect-descriptor --oracle-username "
    "--oracle-password --oracle-pool-min --oracle-pool-max --oracle-pool-timeout-secs "
    "--postgres-db-url --postgres-pool-max": _NO_HISTORY,
})  # fmt: skip
_NOT_NEEDED = _by_flag({
    "--cache-threshold --balance-abs-threshold --balance-rel-threshold":
        "cache and load are weighed by measured speeds",
    "--eviction-interval-secs --max-tree-size":
        "the index follows the engines' caches, up to --max-index-blocks",
    "--max-idle-secs --assignment-mode": "a conversation stays where its prompt is cached",
    "--prefill-policy --decode-policy --bucket-adjust-interval-secs":
        "prefill follows --policy, and decode goes by free memory and load",
    "--mini-lb": "there is one router for every use",
    "--dp-aware": "each data-parallel rank is always a replica",
    "--enable-igw": "several models can always share a router",
    "--worker-startup-timeout-secs --worker-startup-check-interval":
        "a worker joins whenever it is ready",
    "--max-concurrent-requests": "requests wait when the replicas are full, which is measured",
    "--queue-size": "--max-queue-size limits the queue, in bytes",
    "--retry-initial-backoff-ms --retry-max-backoff-ms --retry-backoff-multiplier "
    "--retry-jitter-factor": "a retry goes to another replica at once",
    "--cb-failure-threshold --cb-success-threshold --cb-timeout-duration-secs "
    "--cb-window-duration-secs --disable-circuit-breaker":
        "a failing worker is taken out only while it cannot generate a token",
    "--health-failure-threshold --health-success-threshold --health-check-endpoint "
    "--disable-health-check": "workers are always probed, on routes that cost them no compute",
    "--tokenizer-cache-enable-l0 --tokenizer-cache-l0-max-entries --tokenizer-cache-enable-l1 "
    "--tokenizer-cache-l1-max-memory": "a prefix that was seen lately is never tokenized again",
    "--reasoning-parser --tool-call-parser": "the engines parse answers, so give it to them",
    "--log-dir": "the log goes to standard error; redirect that to keep it",
    "--prometheus-duration-buckets": "the buckets are fixed, to fit the dashboards",
    "--request-id-headers": "the id is always in x-request-id",
    "--enable-trace": "traces are sent whenever --otlp-traces-endpoint is given",
    "--redis-pool-max --redis-retention-days": "Redis holds no conversations",
    "--backend": "workers are always SGLang",
    "--history-backend": "only the engines store responses",
})  # fmt: skip
_POLICIES = {
    "random": ("round_robin", "which spreads requests as evenly"),
    "power_of_two": ("least_load", "which compares every replica, not two"),
    "manual": ("prefix", "which finds a conversation by its prompt, and reads no routing key"),
}
#: sglang-router's default is 60 s, which would leave the load figures stale here.
_SLOW_PROBE_SECONDS = 10


def translate(words: Sequence[str]) -> Translation:
    """Raises `StokerError` with every flag that is refused."""
    groups = _grouped(words)
    given = {flag for flag, _, _ in groups}
    kept: list[str] = []
    notes: list[str] = []
    dropped: dict[str, list[str]] = {}
    refused: dict[str, list[str]] = {}
    for flag, values, as_typed in groups:
        if advice := _refusal(flag, values):
            refused.setdefault(advice, []).append(flag)
        elif flag in _NOT_NEEDED:
            dropped.setdefault(_NOT_NEEDED[flag], []).append(flag)
        elif change := _rewritten(flag, values, given):
            kept += change.words
            notes += change.notes
        else:
            kept += as_typed
            notes += _warnings(flag, values)
    if refused:
        lines = (f"{', '.join(flags)} ({advice})" for advice, flags in refused.items())
        raise StokerError(f"sglang-router's flags that Stoker cannot honour: {'; '.join(lines)}")
    notes += [f"not needed: {', '.join(flags)} ({why})" for why, flags in dropped.items()]
    return Translation(kept, notes)


def _grouped(words: Sequence[str]) -> list[tuple[str, list[str], list[str]]]:
    """Each flag, with its values and with its words as they were typed."""
    groups: list[tuple[str, list[str], list[str]]] = []
    for word in words:
        if word.startswith("--") or word == "-h" or not groups:
            flag, equals, value = word.partition("=")
            groups.append((flag, [value] if equals else [], [word]))
        else:
            groups[-1][1].append(word)
            groups[-1][2].append(word)
    return groups


def _refusal(flag: str, values: list[str]) -> str | None:
    if flag == "--backend" and values != ["sglang"]:
        return "workers must be SGLang; put other providers behind a gateway in front of Stoker"
    if flag == "--history-backend" and values not in (["memory"], ["none"]):
        return _NO_HISTORY
    if flag in ("--worker-urls", "--prefill", "--decode") and any(
        value.startswith("grpc://") for value in values
    ):
        return "start the engines without --grpc-mode, and give their http:// URLs"
    return _REFUSED.get(flag)


def _rewritten(flag: str, values: list[str], given: set[str]) -> Translation | None:
    match flag, values:
        case "--policy", [name] if name in _POLICIES:
            policy, why = _POLICIES[name]
            return Translation([flag, policy], [f"--policy {name} becomes {policy}, {why}"])
        case "--disable-retries", []:
            return Translation(["--retry-max-retries", "0"], [])
        case "--retry-max-retries", _ if "--disable-retries" in given:
            return Translation([], [])
        case "--model-path", _:
            is_overridden = "--tokenizer-path" in given
            return Translation([] if is_overridden else ["--tokenizer-path", *values], [])
        case "--selector" | "--prefill-selector" | "--decode-selector", [labels] if " " in labels:
            return Translation([flag, *labels.split()], [])
        case "--worker-urls", []:
            return Translation([], [])
        case "--cors-allowed-origins", []:
            return Translation([], [f"{flag} is empty, so no origin is allowed; '*' allows all"])
    return None


def _warnings(flag: str, values: list[str]) -> list[str]:
    """For a flag that both routers have, with a value that suits only sglang-router."""
    match flag, values:
        case "--otlp-traces-endpoint", [address] if address.endswith(":4317"):
            return [f"{flag} takes OTLP over HTTP, whose usual port is 4318"]
        case "--health-check-interval-secs", [seconds] if (
            seconds.isdecimal() and float(seconds) >= _SLOW_PROBE_SECONDS
        ):
            return [f"{flag} also sets how often load is read; routing is best without it"]
    return []
