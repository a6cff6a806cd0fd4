"""What an engine says about itself. Only these fields are kept: `/server_info` holds its keys."""

from typing import Any

import msgspec


class KvEventsInfo(msgspec.Struct, frozen=True):
    """Rank r publishes on the base port plus r."""

    endpoint_port_base: int
    replay_endpoint_port_base: int | None = None
    topic: str = ""


class ServerInfo(msgspec.Struct, frozen=True):
    served_model_name: str
    model_path: str = ""
    tokenizer_path: str | None = None
    revision: str | None = None
    chat_template: str | None = None
    default_chat_template_kwargs: dict[str, Any] | None = None
    version: str = ""
    dp_size: int = 1
    page_size: int | None = None
    max_total_num_tokens: int | None = None
    enable_cache_report: bool = False
    is_embedding: bool = False
    kv_events: KvEventsInfo | None = None

    def replicas(self, worker: str) -> dict[str, int | None]:
        """A replica is one cache: its name, and its rank if the worker has several."""
        if self.dp_size > 1:
            return {f"{worker}@{rank}": rank for rank in range(self.dp_size)}
        return {worker: None}


class RankLoad(msgspec.Struct, frozen=True):
    """One data-parallel rank in `/v1/loads`. The totals run from the start of the process."""

    dp_rank: int = 0
    num_running_reqs: int = 0
    num_waiting_reqs: int = 0
    num_waiting_uncached_tokens: int = 0
    num_used_tokens: int = 0
    max_total_num_tokens: int = 0
    total_prefill_uncached_tokens: int = 0
    total_prefill_busy_us: float = 0
    #: Over decode steps with batch size b and microseconds t: the sums of 1, b, t, b*b and b*t.
    decode_moments: tuple[float, ...] | None = None

    @property
    def work_done(self) -> float:
        """Grows whenever the scheduler runs a batch."""
        steps = self.decode_moments[0] if self.decode_moments else 0
        return self.total_prefill_uncached_tokens + steps


class Loads(msgspec.Struct, frozen=True):
    loads: list[RankLoad]
