"""One model's tokens by cause: since the start for Prometheus, and lately for the status page."""

from collections import Counter, deque
from typing import NamedTuple

from stoker.misses.breakers import Breaker, Detector, ranked
from stoker.misses.causes import Split
from stoker.misses.divergence import REMEDIES, Divergence
from stoker.misses.history import History, Recall
from stoker.prompts.blocks import depth_of, tokens_in
from stoker_router.metrics import Metrics, children

WINDOW_SECONDS = 300
_SLICE_SECONDS = 5
_MOST_SAMPLES_IN_A_SLICE = 200
# Enough to hold, 98 times in 100, a like request for any kind that is 1% of the samples.
_SAMPLES_KEPT = 400


class Slice:
    """The counts of a few seconds."""

    def __init__(self, began: float) -> None:
        self.began = began
        self.splits = [0] * len(Split._fields)
        self.requests = self.pooled = self.doubled = 0
        #: By replica: prompt tokens, and cached ones.
        self.prompt: Counter[str] = Counter()
        self.cached: Counter[str] = Counter()
        self.broken: list[tuple[Divergence, float]] = []


class Window(NamedTuple):
    """The counts of the last few minutes."""

    seconds: float
    slices: list[Slice]
    requests: int
    tokens: Split
    pooled: int
    doubled: int
    breakers: list[Breaker]


class MissAccount:
    """Counts one model's prompt tokens by the cause of their miss."""

    def __init__(self, model: str, metrics: Metrics, max_blocks: int, now: float) -> None:
        self.history = History(max_blocks)
        self.detector = Detector(_SAMPLES_KEPT)
        #: Requests since the detector last had a sample. The next sample stands for them all.
        self.unsampled = 0
        self.inter_token = children(metrics.inter_token, [model])
        self.total_time = children(metrics.total_time, [model])
        # A series that starts at zero loses none of its first increase.
        self._checks = {r: metrics.token_checks.labels(model, r) for r in ("same", "different")}
        self._causes = [metrics.causes.labels(model, cause) for cause in Split._fields]
        self._broken = {cause: metrics.broken.labels(model, cause) for cause in REMEDIES}
        self._pooled = metrics.reachable.labels(model, "pooled")
        self._doubled = metrics.reachable.labels(model, "doubled")
        self._slices = deque([Slice(now)], maxlen=WINDOW_SECONDS // _SLICE_SECONDS)

    def turn(self, now: float) -> None:
        if now - self._slices[-1].began >= _SLICE_SECONDS:
            self._slices.append(Slice(now))

    def count(self, replica: str, tokens: Split, recall: Recall) -> None:
        latest, prompt, cached = self._slices[-1], sum(tokens), tokens.cached
        for at, part in enumerate(tokens):
            if part:
                latest.splits[at] += part
                self._causes[at].inc(part)
        pooled = _beyond(cached, recall.pooled, prompt)
        # Twice the cache leaves routing as good as it is.
        doubled = cached + _beyond(pooled, recall.doubled, prompt) - pooled
        self._pooled.inc(pooled)
        self._doubled.inc(doubled)
        latest.requests += 1
        latest.pooled += pooled
        latest.doubled += doubled
        latest.prompt[replica] += prompt
        latest.cached[replica] += cached

    def count_broken(self, divergence: Divergence, tokens: float) -> None:
        self._broken[divergence.cause].inc(tokens)
        if len(broken := self._slices[-1].broken) < _MOST_SAMPLES_IN_A_SLICE:
            broken.append((divergence, tokens))

    def count_check(self, is_same: bool) -> None:
        self._checks["same" if is_same else "different"].inc()

    def window(self, now: float) -> Window:
        slices = list(self._slices)
        return Window(
            max(now - slices[0].began, 1),
            slices,
            sum(each.requests for each in slices),
            Split(*map(sum, zip(*(each.splits for each in slices), strict=True))),
            sum(each.pooled for each in slices),
            sum(each.doubled for each in slices),
            ranked([found for each in slices for found in each.broken]),
        )


def _beyond(known: int, whole_blocks: int, prompt: int) -> int:
    """The history knows only whole blocks, and on average a match goes half a block further."""
    if whole_blocks <= known:
        return known
    return max(min((whole_blocks + tokens_in(depth_of(whole_blocks) + 1)) // 2, prompt), known)
