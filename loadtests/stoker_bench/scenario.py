"""A workload, a fleet and a rate: all that a run needs apart from its router."""

from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path

from stoker.errors import StokerError, first_line
from stoker.prompts.blocks import TOKEN_BYTES, pack
from stoker.prompts.keyer import Keyer
from stoker.prompts.loading import find_tokenizer, load_model_files, read_tokenizer
from stoker_bench.model import CHAT_TEMPLATE, DEFAULT_TOKENIZER
from stoker_bench.workloads.base import Request, Size, Words, Workload
from stoker_bench.workloads.catalog import load_workload
from stoker_sim.hardware import Hardware, attention_pairs
from stoker_sim.profiles import DEFAULT_PROFILE, PROFILES
from stoker_sim.radix import RadixCache

#: The share of a run that only fills the caches, and is left out of every figure.
WARM_UP = 0.3


@dataclass(frozen=True, slots=True)
class Setup:
    """The options that a scenario is built from. Small enough to send to a worker process."""

    workload: str
    size: Size
    tokenizer: str = DEFAULT_TOKENIZER
    chat_template: Path = CHAT_TEMPLATE
    corpus: Path | None = None
    cache_tokens: int | None = None
    hardware: str = DEFAULT_PROFILE
    #: In place of the profile's own.
    prefill_rate: float | None = None
    #: Replicas are this many times faster, and requests come this many times faster too.
    speed: float = 1.0
    #: The share of the replicas that run at half speed.
    slow_share: float = 0.0
    #: With any, that many of the replicas only prefill, and the rest only decode.
    prefill_replicas: int = 0


@dataclass(frozen=True, slots=True)
class Scenario:
    """A workload and a fleet, with the best hit rate and throughput that they allow."""

    workload: Workload
    fleet: list[Hardware]
    prompt_tokens: list[int]
    #: What one LRU cache as large as the whole fleet's would have held of each prompt.
    pooled_tokens: list[int]
    #: Requests a second at which the fleet would be busy all the time, given that one cache.
    saturation: float

    @property
    def first_counted(self) -> int:
        return int(len(self.prompt_tokens) * WARM_UP)

    @property
    def pooled_hit_rate(self) -> float:
        first = self.first_counted
        return sum(self.pooled_tokens[first:]) / sum(self.prompt_tokens[first:])

    @property
    def target(self) -> float:
        """A first-token time to hold: twice what a long prompt (p90) takes alone and cold."""
        long_prompt = sorted(self.prompt_tokens)[len(self.prompt_tokens) * 9 // 10]
        return 2 * self.fleet[-1].prefill_seconds(long_prompt, attention_pairs(long_prompt, 0))

    def arrivals(self, rate: float) -> list[float]:
        times = [request.at for request in self.workload.requests]
        if not (span := times[-1] - times[0]):
            return [at / rate for at in range(len(times))]
        return [(at - times[0]) / span * len(times) / rate for at in times]


@cache
def load_keyer(tokenizer: str, chat_template: Path) -> Keyer:
    return load_model_files(tokenizer).keyer(chat_template)


@cache
def load_words(tokenizer: str) -> Words:
    return Words(read_tokenizer(find_tokenizer(tokenizer)))


def workload_of(setup: Setup) -> Workload:
    return load_workload(setup.workload, load_words(setup.tokenizer), setup.size, setup.corpus)


def prompt_of(request: Request, keyer: Keyer) -> bytes:
    return keyer.tokens(keyer.prompts(request.api.shape, request.prompt())[0])


def filler_answer(number: int, tokens: int) -> bytes:
    """An answer that takes room in a cache and matches no later prompt."""
    return pack([2**31 + number]) * tokens


@lru_cache(maxsize=4)
def build(setup: Setup) -> Scenario:
    workload = workload_of(setup)
    keyer = load_keyer(setup.tokenizer, setup.chat_template)
    replicas = setup.size.replicas
    profile = PROFILES[setup.hardware]
    hardware = replace(
        profile,
        cache_tokens=setup.cache_tokens or workload.cache_tokens,
        prefill_rate=setup.prefill_rate or profile.prefill_rate,
    ).faster(setup.speed)
    slow = round(replicas * setup.slow_share)
    prefills = setup.prefill_replicas
    pooled = RadixCache(hardware.cache_tokens * (prefills or replicas), hardware.page_size)
    recent = RadixCache(hardware.cache_tokens, hardware.page_size)
    prompt_tokens, pooled_tokens, seconds = [], [], []
    for number, request in enumerate(workload.requests):
        try:
            prompt = prompt_of(request, keyer)
        except Exception as error:
            where = f"{setup.workload}, request {number + 1}"
            raise StokerError(f"{where} cannot be rendered: {first_line(error)}") from None
        namespace = request.salt, ""
        prompt_tokens.append(len(prompt) // TOKEN_BYTES)
        answer = filler_answer(number, request.answer - 1)
        pooled_tokens.append(_serve(pooled, prompt, b"" if prefills else answer, namespace))
        new = prompt_tokens[-1] - pooled_tokens[-1]
        prefill = hardware.prefill_seconds(new, attention_pairs(new, pooled_tokens[-1]))
        # A decode step is shared by as many requests as fit in memory together.
        shared = 0 if prefills else _serve(recent, prompt, answer, namespace)
        own_tokens = prompt_tokens[-1] - shared + request.answer
        batch = min(hardware.cache_tokens / own_tokens, hardware.max_running)
        step = hardware.step_seconds(batch, batch * (prompt_tokens[-1] + request.answer / 2))
        seconds.append((prefill, request.answer * step / batch))
    counted = seconds[int(len(seconds) * WARM_UP) :]
    prefill, decode = (sum(part) / len(counted) for part in zip(*counted, strict=True))
    saturation = (replicas - slow / 2) / (prefill + decode)
    if prefills:  # the busier side sets it
        saturation = 1 / max(prefill / prefills, decode / (replicas - prefills))
    return Scenario(
        workload,
        [hardware.faster(0.5)] * slow + [hardware] * (replicas - slow),
        prompt_tokens,
        pooled_tokens,
        saturation,
    )


def _serve(cache: RadixCache, prompt: bytes, answer: bytes, namespace: tuple[str, str]) -> int:
    _, cached = cache.match(prompt[:-TOKEN_BYTES], namespace)
    cache.insert(prompt, namespace)
    cache.insert(prompt + answer, namespace)
    cache.shrink_to(cache.capacity)
    return cached
