"""The engine's batching, without a clock: prefill goes first and stalls every decode."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from stoker.prompts.blocks import TOKEN_BYTES
from stoker.wire.reports import RankLoad
from stoker_sim.radix import Node, RadixCache


@dataclass(frozen=True, slots=True)
class Hardware:
    """The defaults are in the range of an 8B model on one data-centre GPU."""

    cache_tokens: int = 400_000
    prefill_rate: float = 20_000.0  # tokens a second
    step_base: float = 0.008  # seconds for any forward pass
    step_per_request: float = 0.000_15
    chunk_tokens: int = 8192
    max_running: int = 256
    page_size: int = 16

    def faster(self, times: float) -> "Hardware":
        return replace(
            self,
            prefill_rate=self.prefill_rate * times,
            step_base=self.step_base / times,
            step_per_request=self.step_per_request / times,
        )


@dataclass(slots=True, eq=False)
class Job:
    prompt: bytes
    answer: bytes
    #: Called after each batch that gave it tokens, and when it is aborted.
    on_progress: Callable[["Job"], None]
    namespace: tuple[str, str] = ("", "")
    cached: int = 0
    written: int = 0
    done: bool = False
    aborted: bool = False
    _node: Node | None = field(default=None, repr=False)
    _to_prefill: int = 0
    _reserved: int = 0

    @property
    def prompt_tokens(self) -> int:
        return len(self.prompt) // TOKEN_BYTES

    @property
    def answer_tokens(self) -> int:
        return len(self.answer) // TOKEN_BYTES


class Scheduler:
    """Call `begin`, let the time that it returns pass, then call `end`."""

    def __init__(self, hardware: Hardware, publishes: bool = False) -> None:
        self.hardware = hardware
        self.cache = RadixCache(hardware.cache_tokens, hardware.page_size, publishes)
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self._prefilling: list[Job] = []
        self._reserved = 0
        self._steps = 0
        self._prefill_tokens = 0
        self._prefill_seconds = 0.0
        self._moments = [0.0] * 5

    @property
    def jobs(self) -> int:
        return len(self.waiting) + len(self._prefilling) + len(self.running)

    def fits(self, job: Job) -> bool:
        return job.prompt_tokens + job.answer_tokens <= self.cache.capacity

    def abort(self, job: Job) -> None:
        if job.done:
            return
        for jobs in (self.waiting, self._prefilling, self.running):
            if job in jobs:
                jobs.remove(job)
        job.aborted = True
        self._release(job)
        job.on_progress(job)

    def begin(self, most_steps: int = 1) -> float | None:
        """Start a batch and return its seconds, or None when idle.

        Up to `most_steps` decode steps are taken as one; `cut_short` ends them early.
        """
        hardware = self.hardware
        tokens = self._plan_prefill()
        if self._prefilling:
            self._steps = 0
            seconds = hardware.step_base + tokens / hardware.prefill_rate
            self._prefill_tokens += tokens
            self._prefill_seconds += seconds
            return seconds
        if not self.running:
            return None
        self._steps = min(most_steps, *(job.answer_tokens - job.written for job in self.running))
        return self._steps * self._step_seconds()

    def cut_short(self, elapsed: float) -> float | None:
        """A request has come during decode: stop after this step, and return the new length."""
        if self._steps <= 1:
            return None
        self._steps = min(self._steps, int(elapsed / self._step_seconds()) + 1)
        return self._steps * self._step_seconds()

    def end(self) -> None:
        if steps := self._steps:
            batch, micros = len(self.running), self._step_seconds() * 1e6
            for at, value in enumerate((1, batch, micros, batch * batch, batch * micros)):
                self._moments[at] += steps * value
            self._steps = 0
            advanced, self.running = self.running, []
        else:
            steps = 1
            advanced = [job for job in self._prefilling if not job._to_prefill]
            self._prefilling = [job for job in self._prefilling if job._to_prefill]
            for job in advanced:
                self._hold(job, self.cache.insert(job.prompt, job.namespace))
                self._reserve(job, job.answer_tokens)
        for job in advanced:
            job.written = min(job.written + steps, job.answer_tokens)
            if job.written < job.answer_tokens:
                self.running.append(job)
            else:
                self.cache.insert(job.prompt + job.answer[:-TOKEN_BYTES], job.namespace)
                self._release(job)
            job.on_progress(job)

    def load(self, rank: int = 0) -> RankLoad:
        return RankLoad(
            dp_rank=rank,
            num_running_reqs=len(self.running) + len(self._prefilling),
            num_waiting_reqs=len(self.waiting),
            num_waiting_uncached_tokens=sum(job.prompt_tokens - job.cached for job in self.waiting),
            num_used_tokens=self.used_tokens,
            max_total_num_tokens=self.cache.capacity,
            max_running_requests=self.hardware.max_running,
            total_prefill_uncached_tokens=self._prefill_tokens,
            total_prefill_busy_us=round(self._prefill_seconds * 1e6),
            decode_moments=(*self._moments, self._moments[1]),
        )

    @property
    def used_tokens(self) -> int:
        """What running requests hold; evictable cache is left out."""
        return self.cache.locked + self._reserved

    @property
    def decode_throughput(self) -> float:
        return len(self.running) / self._step_seconds()

    def _step_seconds(self) -> float:
        return self.hardware.step_base + self.hardware.step_per_request * len(self.running)

    def _plan_prefill(self) -> int:
        room = self.hardware.chunk_tokens
        at = 0
        while room and (at < len(self._prefilling) or self._admit_next()):
            job = self._prefilling[at]
            taken = min(room, job._to_prefill)
            job._to_prefill -= taken
            room -= taken
            at += 1
        return self.hardware.chunk_tokens - room

    def _admit_next(self) -> bool:
        if not self.waiting or self.jobs - len(self.waiting) >= self.hardware.max_running:
            return False
        job = self.waiting[0]
        # The last token is always computed, to give the first token of the answer.
        node, job.cached = self.cache.match(job.prompt[:-TOKEN_BYTES], job.namespace)
        needed = job.prompt_tokens - job.cached + job.answer_tokens
        self._hold(job, node)
        if self.used_tokens + needed > self.cache.capacity:
            self._hold(job, None)
            return False
        job._to_prefill = job.prompt_tokens - job.cached
        self._reserve(job, needed)
        self.cache.shrink_to(self.cache.capacity - self._reserved)
        self._prefilling.append(self.waiting.popleft())
        return True

    def _hold(self, job: Job, node: Node | None) -> None:
        if node:
            self.cache.lock(node)
        if job._node:
            self.cache.lock(job._node, -1)
        job._node = node

    def _reserve(self, job: Job, tokens: int) -> None:
        self._reserved += tokens - job._reserved
        job._reserved = tokens

    def _release(self, job: Job) -> None:
        job.done = True
        self._hold(job, None)
        self._reserve(job, 0)
