"""The ways in which an engine's cache and its reports differ from those of a plain model."""

from typing import NamedTuple

from stoker.wire.reports import Role, ServerInfo


class Traits(NamedTuple):
    """Facts about one replica that stay the same while it runs."""

    #: The hierarchical cache's tier in host memory. It has a copy of what the GPU holds.
    host_tokens: int = 0
    #: Mamba and sliding-window layers can only go on from where the engine saved their state.
    needs_checkpoints: bool = False
    pipeline_stages: int = 1
    role: Role = Role.WHOLE


def traits_of(info: ServerInfo) -> Traits:
    needs_checkpoints = info.uses_mamba_radix_cache or _slides(info)
    return Traits(_host_tokens(info), needs_checkpoints, info.pp_size, info.role)


def _slides(info: ServerInfo) -> bool:
    return any(state.memory_usage.token_capacity_swa for state in info.internal_states)


def _host_tokens(info: ServerInfo) -> int:
    if not info.enable_hierarchical_cache or info.hicache_host_memory_mode == "buffer_only":
        return 0
    on_gpu, ratio = info.max_total_num_tokens or 0, info.hicache_ratio
    for state in info.internal_states[:1]:
        ratio = (
            state.hicache_ratio or ratio
        )  # it lowers its default when the host is short of memory
        if info.hicache_size and state.memory_usage.kvcache:
            ratio = info.hicache_size * 1e9 / (state.memory_usage.kvcache * 2**30)
    return int(on_gpu * (ratio or 0))
