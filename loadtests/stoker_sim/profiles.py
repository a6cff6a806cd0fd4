"""Named hardware profiles.

All but `constant` are fitted to NVIDIA's AIConfigurator 0.12.0, whose tables are SGLang 0.5.14's
kernels timed on these GPUs. docs/benchmarks.md has the errors of the fit.
"""

from stoker_sim.hardware import Hardware

# An assumption, not a measurement: about two thirds of what PCIe 5.0 x16 can carry.
_HOST_BYTES_A_SECOND = 40e9

_Terms = tuple[float, float, float, float]


def _fitted(prefill_ms: _Terms, decode_ms: _Terms, cache_tokens: int, token_bytes: int) -> Hardware:
    """`token_bytes` is the size of one token's KV on each GPU."""
    floor, base, per_token, per_pair = (ms / 1000 for ms in prefill_ms)
    step, per_request, per_context, experts = (ms / 1000 for ms in decode_ms)
    return Hardware(
        cache_tokens,
        prefill_rate=1 / per_token,
        prefill_base=base,
        prefill_floor=floor,
        prefill_per_pair=per_pair,
        step_base=step,
        step_per_request=per_request,
        step_per_context=per_context,
        step_experts=experts,
        host_load_rate=_HOST_BYTES_A_SECOND / token_bytes,
    )


PROFILES = {
    "llama-8b-h100": _fitted(
        (7.35, 3.31, 0.0197, 8.68e-7), (6.46, 0.00696, 4.25e-5, 0), 382_703, 131_072
    ),
    "llama-8b-h200": _fitted(
        (5.33, 3.10, 0.0196, 8.87e-7), (4.83, 0.00785, 2.89e-5, 0), 882_472, 131_072
    ),
    "qwen-32b-2xh100": _fitted(
        (17.8, 7.08, 0.0493, 1.75e-6), (13.7, 0.0163, 4.51e-5, 0), 249_468, 131_072
    ),
    "deepseek-v3-8xh200": _fitted(
        (18.2, 20.0, 0.0334, 3.48e-6), (6.61, 0.0735, 1.73e-5, 14.2), 483_257, 70_272
    ),
    "constant": Hardware(),
}
DEFAULT_PROFILE = "llama-8b-h100"
