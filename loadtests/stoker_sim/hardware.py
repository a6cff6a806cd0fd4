"""What a simulated replica's steps cost, and how its engine is set up."""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class Hardware:
    """One replica's GPUs, model and engine settings. Times are in seconds.

    The defaults are the `constant` profile, in which the length of a context costs nothing.
    """

    cache_tokens: int = 400_000
    #: Tokens a second, apart from attention to earlier tokens.
    prefill_rate: float = 20_000.0
    #: A decode step takes this, and `step_per_request` more for each request in it.
    step_base: float = 0.008
    step_per_request: float = 0.000_15
    chunk_tokens: int = 8192
    max_running: int = 256
    page_size: int = 16

    #: The fixed part of a prefill; None means `step_base`.
    prefill_base: float | None = None
    prefill_floor: float = 0.0
    #: For each pair of a new token and an earlier one that it attends to.
    prefill_per_pair: float = 0.0
    #: For each token in the contexts of a decode batch.
    step_per_context: float = 0.0
    #: For reading every expert of a mixture-of-experts model. A small batch reads fewer.
    step_experts: float = 0.0

    #: The hierarchical cache. It holds a copy of what the GPU holds, so the two do not add up.
    host_cache_tokens: int = 0
    host_load_rate: float = 300_000.0  # tokens a second

    #: Hybrid and Mamba models keep their state only at multiples of this, which is usually 64.
    state_grid: int = 0
    #: Sliding-window layers keep only this many tokens before the end of a prompt.
    sliding_window: int = 0
    #: EAGLE speculation caches pairs of tokens, so every hit is one token shorter.
    eagle: bool = False
    #: A vision model's placeholder token, which KV events show as a 62-bit pad id.
    image_token: int | None = None
    #: With pipeline parallelism, a load report counts one stage's running requests.
    pipeline_stages: int = 1
    #: The decode side of a pair is sent its prompts' KV, so they take memory and no time.
    receives_kv: bool = False

    def prefill_seconds(self, tokens: float, pairs: float) -> float:
        """One forward pass over `tokens` new tokens; see `attention_pairs`."""
        base = self.step_base if self.prefill_base is None else self.prefill_base
        work = tokens / self.prefill_rate + pairs * self.prefill_per_pair
        return max(self.prefill_floor, base + work)

    def step_seconds(self, batch: float, context: float) -> float:
        """One decode step of `batch` requests, whose contexts add up to `context` tokens."""
        experts = self.step_experts * (1 - math.exp(-batch / 16))
        attention = self.step_per_context * context
        return self.step_base + self.step_per_request * batch + attention + experts

    def faster(self, times: float) -> "Hardware":
        return replace(
            self,
            prefill_rate=self.prefill_rate * times,
            prefill_base=self.prefill_base and self.prefill_base / times,
            prefill_floor=self.prefill_floor / times,
            prefill_per_pair=self.prefill_per_pair / times,
            step_base=self.step_base / times,
            step_per_request=self.step_per_request / times,
            step_per_context=self.step_per_context / times,
            step_experts=self.step_experts / times,
            host_load_rate=self.host_load_rate * times,
        )


def attention_pairs(new: int, earlier: int) -> float:
    """Each new token attends to all the earlier ones, and on average to half the new ones."""
    return new * (earlier + new / 2)
