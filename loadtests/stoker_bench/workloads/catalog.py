"""Workloads by name."""

from pathlib import Path

from stoker.errors import StokerError
from stoker_bench.workloads import recorded
from stoker_bench.workloads.base import Size, Words, Workload
from stoker_bench.workloads.generated import GENERATED, generate

FROM_CORPUS = {
    "mooncake": ("traces/mooncake_conversation.jsonl.gz", recorded.read_mooncake),
    "coding": ("traces/agent_sessions.jsonl.gz", recorded.read_coding_agents),
    "tool-calls": ("requests/tau_airline.jsonl.gz", recorded.read_tool_conversations),
}


def available(corpus: Path | None) -> list[str]:
    return [*(FROM_CORPUS if corpus else ()), *GENERATED]


def default_requests(name: str, replicas: int) -> int:
    """Enough to fill the fleet's caches several times over."""
    if name not in GENERATED and name not in FROM_CORPUS:
        return 20_000
    return (4000 if name == "mooncake" else 2000) * max(replicas, 8) // 8


def load_workload(name: str, words: Words, size: Size, corpus: Path | None) -> Workload:
    """`name` is a built-in workload, or the path of a log."""
    if name in GENERATED:
        return generate(name, words, size)
    if name in FROM_CORPUS:
        if corpus is None:
            raise StokerError(f"the workload {name} needs --corpus")
        file, read = FROM_CORPUS[name]
        return read(corpus / file, words, size)
    if not Path(name).exists():
        known = ", ".join([*GENERATED, *FROM_CORPUS])
        raise StokerError(f"{name} is neither a file nor one of the workloads {known}")
    return recorded.read_log(Path(name), words, size)
