"""Keep one engine warm: when it comes up, when more is declared, and after a flush."""

import asyncio
import logging
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from time import monotonic, time

from stoker.hot.items import Heat, Item
from stoker.prompts.blocks import Partition
from stoker.runtime.tasks import together, wait_for
from stoker.wire.reports import ServerInfo
from stoker_operator.warming.canary import Canary
from stoker_operator.warming.engine import Engine, GoneError, RefusedError, UnfitError
from stoker_operator.warming.items import Declared, Prefix, choose_prefixes, key_of, learned_in
from stoker_operator.warming.progress import Progress
from stoker_operator.warming.rank import Rank
from stoker_operator.warming.surroundings import Surroundings

log = logging.getLogger(__name__)

CANARY_SECONDS = 5.0
_POLL_SECONDS = 0.25
_RETRY_SECONDS = 60
_LONGEST_PAUSE_SECONDS = 120
# Shares of the time budget. Grammars that miss theirs are compiled after the gate has opened.
_GRAMMARS_UNTIL, _PREFIXES_UNTIL = 0.5, 0.95


class Job:
    def __init__(
        self, name: str, identity: str, engine: Engine, declared: Declared, around: Surroundings
    ) -> None:
        self.name = name
        self.identity = identity
        self.is_gated = self.is_leaving = False
        self.progress = Progress()
        self.info: ServerInfo | None = None
        self.declared = declared
        self._engine = engine
        self._around = around
        self._changed = asyncio.Event()
        self._is_cold = False

    def want(self, declared: Declared) -> None:
        if declared is not self.declared:
            self.declared = declared
            self._changed.set()

    async def run(self) -> None:
        while True:
            try:
                if await self._engine.is_up():
                    self.progress.up_since = self.progress.up_since or time()
                    self.info = await self._engine.info()
                    await self._tend(self.info)
            except GoneError:
                self.progress = Progress()
            except (UnfitError, RefusedError) as error:
                if str(error) != self.progress.problem:
                    log.warning("cannot warm %s: %s", self.name, error)
                self.progress.problem = str(error)
                await asyncio.sleep(CANARY_SECONDS / 2)
            await asyncio.sleep(_POLL_SECONDS)

    async def _tend(self, info: ServerInfo) -> None:
        if info.is_embedding:
            self.progress = Progress(time(), is_settled=True, is_idle=True, summary="no cache")
            self._around.listener.settled(self.name, self.progress, 0)
            await asyncio.Future()
        canary = Canary(self._engine, info)
        self._is_cold |= not await canary.is_there() or self.is_gated
        has_cache = await canary.is_there()
        pause = 0.0
        while True:
            began = monotonic()
            await self._keep_until_flushed(info, canary if has_cache else None)
            log.info("%s has lost its cache", self.name)
            self._is_cold = True
            # Whatever keeps emptying it, warming must not keep the engine busy.
            is_again = monotonic() - began < self.declared.budget.seconds
            await asyncio.sleep(pause if is_again else 0)
            pause = min(2 * pause + CANARY_SECONDS, _LONGEST_PAUSE_SECONDS) if is_again else 0

    async def _keep_until_flushed(self, info: ServerInfo, canary: Canary | None) -> None:
        ranks = [
            Rank(name, number, self._engine, info, self, self._around)
            for name, number in info.replicas(self.name).items()
        ]
        hot = await self._around.learned(info) if self._is_cold else ()
        await self._warm(info, ranks, warmed_for := self.declared, hot, is_first=True)
        self._is_cold, hot = False, ()
        retry_at = monotonic() + _RETRY_SECONDS
        look_at = 0.0  # at once, since warming has made the canary the oldest entry
        while True:
            # Another pod may since have shown that what was withheld is harmless.
            is_due = monotonic() > retry_at and any(r.withholds for r in ranks)
            if self.declared is not warmed_for or is_due:
                retry_at = monotonic() + _RETRY_SECONDS
                await self._warm(info, ranks, warmed_for := self.declared, (), is_first=False)
            await wait_for(self._changed, look_at - monotonic())
            if monotonic() >= look_at:
                look_at = monotonic() + CANARY_SECONDS
                with suppress(UnfitError):
                    if canary and await canary.was_flushed():
                        return

    async def _warm(
        self,
        info: ServerInfo,
        ranks: list[Rank],
        declared: Declared,
        hot: Sequence[tuple[Item, Heat]],
        is_first: bool,
    ) -> None:
        progress, began = self.progress, monotonic()
        progress.is_idle = False
        learned_grammars, learned = learned_in(hot, info.served_model_name)
        grammars = [*declared.grammars, *learned_grammars]
        # A learned item that fails is nobody's to mend, so only declared ones are reported.
        wanted = {request.digest for request in declared.grammars}
        wanted |= {prefix.request.digest for prefix in declared.prefixes}
        unusable: list[str] = []

        async def within(share: float, work: Awaitable[None]) -> bool:
            with suppress(TimeoutError):
                async with asyncio.timeout(began + share * declared.budget.seconds - monotonic()):
                    await work
                    return True
            return False

        def report() -> None:
            failed = (why for r in ranks for d, why in r.failures.items() if d in wanted)
            progress.failures = [*unusable, *failed]

        with self._around.trials.at_work(self, info):
            if is_first:
                await within(_GRAMMARS_UNTIL, together(rank.exercise() for rank in ranks))
            compiled = await within(_GRAMMARS_UNTIL, together(r.compile(grammars) for r in ranks))
            caching = self._cache(info, ranks, declared, learned, unusable)
            cached = await within(_PREFIXES_UNTIL, caching)
        report()
        progress.is_settled, progress.is_cut_short = True, not (compiled and cached)
        progress.problem, progress.summary = None, _summary(ranks, progress)
        if is_first:
            self._around.listener.settled(self.name, progress, monotonic() - began)
        if not compiled:
            await together(rank.compile(grammars) for rank in ranks)
            report()
        progress.is_idle = True

    async def _cache(
        self,
        info: ServerInfo,
        ranks: list[Rank],
        declared: Declared,
        learned: Sequence[Prefix],
        unusable: list[str],
    ) -> None:
        model, prefixes = info.served_model_name, []
        for request in (r for r, only_for in declared.prefixes if only_for in (None, model)):
            try:
                tokens = await self._engine.tokens(request.body)
            except RefusedError as error:
                unusable.append(f"{request.name}: {error}")
                continue
            key = key_of(tokens, model, Partition())
            prefixes.append(Prefix(request.name, tokens, key, chat=request))
        room = (info.max_total_num_tokens or 0) * declared.budget.cache_percent // 100
        replicas = self._around.replicas_of(model)
        await together(
            rank.cache(choose_prefixes(prefixes, learned, rank.name, replicas, room))
            for rank in ranks
        )


def _summary(ranks: Sequence[Rank], progress: Progress) -> str:
    grammars, prefixes = min(r.grammars for r in ranks), sum(r.prefixes for r in ranks)
    failed = f", {len(set(progress.failures))} failed" if progress.failures else ""
    ending = "; out of time" if progress.is_cut_short else ""
    return f"grammars: {grammars}, prefixes: {prefixes}{failed}{ending}"
