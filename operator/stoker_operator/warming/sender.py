"""Choose which engine tries a new item first, since the item may crash it."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager

from stoker.registry.trials import Trial, Trials
from stoker.runtime.tasks import Tasks
from stoker.wire.reports import ServerInfo
from stoker_operator.warming.engine import Engine, EngineDownError
from stoker_operator.warming.target import Target

#: How long blame for a death waits. A deletion or an eviction shows in the pod by then.
BLAME_SECONDS = 2.0


class WithheldError(Exception):
    """This item is not sent now, and may be later."""


class ItemSender:
    """Sends a new item to one engine, a gated one if there is any, and holds the others back."""

    def __init__(self, trials: Trials, tasks: Tasks) -> None:
        self._trials = trials
        self._tasks = tasks
        #: By model: how many engines that serve nobody are being warmed.
        self._gated_engines: Counter[str] = Counter()

    def is_proven(self, info: ServerInfo, digest: str) -> bool:
        return self._trials.is_proven(_trial(info, digest))

    @contextmanager
    def warming(self, target: Target, info: ServerInfo) -> Iterator[None]:
        """While a gated engine is inside this block, serving ones leave new items to it."""
        self._gated_engines[info.served_model_name] += (is_gated := target.is_gated)
        try:
            yield
        finally:
            self._gated_engines[info.served_model_name] -= is_gated

    async def send(
        self,
        target: Target,
        engine: Engine,
        info: ServerInfo,
        digest: str,
        call: Callable[[], Awaitable[object]],
    ) -> None:
        trials, trial = self._trials, _trial(info, digest)
        while not trials.is_proven(trial):
            if not await trials.wait_for_first_try(trial):
                if target.is_gated or not self._gated_engines[info.served_model_name]:
                    break
                await asyncio.sleep(0.1)
        if trials.is_quarantined(digest):
            raise WithheldError("it is quarantined")
        if trials.is_proven(trial):
            try:
                await call()
            except EngineDownError as error:
                if error.in_flight:
                    trials.doubt(trial)  # several were in flight; next time it goes alone
                raise
        elif trials.has_crashed_lately(digest) and not target.is_gated:
            raise WithheldError("an engine died with it, so only a gated pod may try it")
        else:
            await self._try_first(target, engine, trial, call)

    async def _try_first(
        self, target: Target, engine: Engine, trial: Trial, call: Callable[[], Awaitable[object]]
    ) -> None:
        failure: Exception | None = None

        async def has_died() -> bool:
            nonlocal failure
            if await engine.answers():
                failure = WithheldError("the connection broke while it was in flight")
                return False
            await asyncio.sleep(BLAME_SECONDS)
            return not target.is_leaving

        async def try_and_judge() -> None:
            nonlocal failure
            try:
                await call()
                self._trials.note_served(trial)
            except Exception as error:
                failure = error
                if isinstance(error, EngineDownError) and error.in_flight:
                    await self._trials.note_lost_connection(trial, str(target), has_died)

        # It is a task of its own, because a crash also ends the job that is waiting here.
        (first_try := ExitStack()).enter_context(self._trials.first_try(trial))
        task = self._tasks.start(try_and_judge())
        task.add_done_callback(lambda _: first_try.close())
        try:
            await asyncio.wait([task])
        finally:
            if target.is_leaving:
                task.cancel()  # its node may be gone, and never answer
        if failure:
            raise failure


def _trial(info: ServerInfo, digest: str) -> Trial:
    """What one model on one engine version has survived says nothing about another."""
    return Trial(digest, f"{info.served_model_name} {info.version}")
