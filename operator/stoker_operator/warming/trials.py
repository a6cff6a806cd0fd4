"""An item can crash an engine, so one engine tries it before the others get it."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from time import time

from stoker.registry.quarantine import Quarantine
from stoker.runtime.tasks import Tasks
from stoker.wire.reports import ServerInfo
from stoker_operator.warming.engine import EngineDownError, EngineUnavailableError
from stoker_operator.warming.target import Target

#: A deletion or an eviction shows in the pod by then.
BLAME_SECONDS = 2.0
# The engine gives up on a grammar after 10,000 steps: 50 s when it is idle, and minutes under load.
_TRIAL_SECONDS = 540
_MOST_PROVEN = 200_000


class WithheldError(Exception):
    """Engines have died with this item in flight."""


class Trials:
    """Tracks which items are proven harmless, for each model and engine version."""

    def __init__(self, quarantine: Quarantine, tasks: Tasks) -> None:
        self._quarantine = quarantine
        self._tasks = tasks
        self._proven: set[tuple[str, str, str]] = set()
        self._under_way: dict[tuple[str, str, str], asyncio.Task[None]] = {}
        self._gated_engines: Counter[str] = Counter()

    def is_proven(self, info: ServerInfo, digest: str) -> bool:
        return _proof(info, digest) in self._proven

    @contextmanager
    def warming(self, target: Target, info: ServerInfo) -> Iterator[None]:
        """While an engine that serves nobody is being warmed, it does the trying."""
        self._gated_engines[info.served_model_name] += (is_gated := target.is_gated)
        try:
            yield
        finally:
            self._gated_engines[info.served_model_name] -= is_gated

    async def send(
        self, target: Target, info: ServerInfo, digest: str, call: Callable[[], Awaitable[object]]
    ) -> None:
        proof = _proof(info, digest)
        while proof not in self._proven:
            if trial := self._under_way.get(proof):
                await asyncio.wait([trial])
            elif not target.is_gated and self._gated_engines[info.served_model_name]:
                await asyncio.sleep(0.1)
            else:
                break
        record = self._quarantine.of(digest)
        if record.is_quarantined:
            raise WithheldError("it is quarantined")
        if proof in self._proven:
            try:
                await call()
            except EngineDownError as error:
                if error.in_flight:
                    self._proven.discard(proof)  # next time it goes alone, and can be blamed
                raise
        elif record.has_crashed_lately(time()) and not target.is_gated:
            raise WithheldError("an engine died with it, so only a gated pod may try it")
        else:
            errors: list[Exception] = []
            # The crash that ends this caller must not end the verdict.
            trial = self._tasks.start(self._try(target, proof, call, errors))
            self._under_way[proof] = trial
            trial.add_done_callback(lambda _: self._under_way.pop(proof))
            try:
                await asyncio.wait([trial])
            finally:
                if target.is_leaving:
                    trial.cancel()  # its node may be gone, and never answer
            for failure in errors:
                raise failure

    async def _try(
        self,
        target: Target,
        proof: tuple[str, str, str],
        call: Callable[[], Awaitable[object]],
        errors: list[Exception],
    ) -> None:
        digest = proof[-1]
        try:
            async with asyncio.timeout(_TRIAL_SECONDS):
                await call()
            if len(self._proven) >= _MOST_PROVEN:
                self._proven.clear()
            self._proven.add(proof)
        except TimeoutError:
            errors.append(EngineUnavailableError("the engine does not answer"))
        except Exception as error:
            errors.append(error)
            if isinstance(error, EngineDownError) and error.in_flight:
                await asyncio.sleep(BLAME_SECONDS)
                if not target.is_leaving:
                    self._quarantine.crashed(digest, str(target))


def _proof(info: ServerInfo, digest: str) -> tuple[str, str, str]:
    return info.served_model_name, info.version, digest
