"""Keep the declared adapters loaded on a changing set of engines: observe, plan, apply."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from stoker.adapters.records import Adapter, Withdrawal
from stoker.runtime.tasks import Tasks, wait_for
from stoker.wire.reports import Role, ServerInfo
from stoker_operator.adapters.catalog import Catalog
from stoker_operator.adapters.engine import AdapterEngine
from stoker_operator.adapters.plan import EngineState, Step, plan_adapters
from stoker_operator.warming.target import Target

#: Between rounds. Each one asks every engine that has slots for its list.
ROUND_SECONDS = 1.0


class Placement(NamedTuple):
    """Where an adapter is loaded, and why not elsewhere."""

    engines: list[str]
    problems: list[str]


class Keeper:
    """Engines take their steps side by side, so that one's slow download holds up no other."""

    def __init__(
        self, redis_url: str | None, api_key: str | None, admin_key: str | None, namespace: str = ""
    ) -> None:
        self.catalog = Catalog(redis_url, namespace)
        self.engines: dict[str, AdapterEngine] = {}
        #: Whether the last round found nothing to do, and nothing under way.
        self.is_settled = False
        self._keys = api_key, admin_key or api_key
        self._tasks = Tasks()
        self._waiting: dict[str, asyncio.Event] = {}
        self._is_due = asyncio.Event()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._tasks.stop()
        self._track(())
        await self.catalog.close()

    async def wait_until_loaded(self, target: Target) -> set[str]:
        """The adapters of an engine that has just come up, once it has taken or refused its own."""
        event = self._waiting[target.name] = asyncio.Event()
        self._is_due.set()
        try:
            await event.wait()
        finally:
            if self._waiting.get(target.name) is event:
                del self._waiting[target.name]
        engine = self.engines.get(target.name)
        return set(engine.loaded or ()) if engine else set()

    async def wait_for_next_round(self) -> None:
        """It comes early when an engine has come up or has taken its steps."""
        await wait_for(self._is_due, ROUND_SECONDS)

    async def observe(self, running: Iterable[tuple[Target, ServerInfo]]) -> list[EngineState]:
        """The engines that have slots, and answer."""
        self._track(running)
        states = await asyncio.gather(*(engine.observe() for engine in self.engines.values()))
        return [state for state in states if state]

    async def step(self, running: Iterable[tuple[Target, ServerInfo]]) -> None:
        """One round. It starts the steps, and does not wait for them."""
        waiting = dict(self._waiting)  # an earlier look may have been at the engine's last run
        answered = await self.observe(running)
        groups: dict[tuple[str, Role], list[EngineState]] = defaultdict(list)
        for state in answered:
            info = self.engines[state.name].info
            groups[info.served_model_name, info.role].append(state)  # both sides of a pair need it
        steps: dict[str, list[Step]] = defaultdict(list)
        catalog = self.catalog
        for (model, _), group in groups.items():
            adapters = [each for each in catalog.declared.values() if each.model == model]
            for step in plan_adapters(adapters, group, catalog.traffic, catalog.retired):
                steps[step.engine].append(step)
        for name, own in steps.items():
            self.engines[name].expect(own)
            self._tasks.start(self._take(self.engines[name], own))
        settled = {state.name for state in answered if not state.is_busy} - steps.keys()
        self.is_settled = len(settled) == len(answered)
        for name in settled & waiting.keys():
            waiting[name].set()

    def placement_of(self, adapter: Adapter) -> Placement:
        name, path = adapter.name, adapter.path
        able = {
            engine.target.name: engine
            for engine in self.engines.values()
            if engine.info.served_model_name == adapter.model and engine.loaded is not None
        }
        holders = sorted(n for n, engine in able.items() if (engine.loaded or {}).get(name) == path)
        failures = (able[n].failures.get(name) for n in sorted(able.keys() - holders))
        problems = [failure.message for failure in failures if failure and failure.path == path]
        if not able:
            problems = [f"no running engine serves {adapter.model} with LoRA enabled"]
        elif self.is_settled and not problems and len(holders) < adapter.min_replicas:
            problems = [f"there is a slot for it on {len(holders)} of {len(able)} engines"]
        return Placement(holders, problems)

    def _track(self, running: Iterable[tuple[Target, ServerInfo]]) -> None:
        before, self.engines = self.engines, {}
        for target, info in running:
            known = before.get(target.name)
            if known and known.target is target and known.info == info:
                self.engines[target.name] = before.pop(target.name)
            elif info.adapter_slots:
                self.engines[target.name] = AdapterEngine(target, info, *self._keys)
        for gone in before.values():
            gone.disconnect()
        for engine in self.engines.values():
            for name, failure in list(engine.failures.items()):
                adapter = self.catalog.declared.get(name)
                is_loaded = (engine.loaded or {}).get(name) == failure.path
                if not is_loaded and (adapter is None or adapter.path != failure.path):
                    del engine.failures[name]  # a corrected source need not wait out the pause

    async def _take(self, engine: AdapterEngine, steps: Sequence[Step]) -> None:
        try:
            leaving = [Withdrawal(s.name, s.path, s.engine) for s in steps if not s.loads]
            await self.catalog.give_notice(leaving)
            await engine.take(steps)
        finally:
            engine.end_steps()
            self._is_due.set()
            if self.engines.get(engine.target.name) is not engine:
                engine.disconnect()
