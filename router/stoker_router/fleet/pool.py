"""One model's replicas. A replica is one data-parallel rank of a worker: one cache."""

import asyncio
import logging
import sys
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from stoker.errors import StokerError
from stoker.gossip import Warmed
from stoker.hot.store import scope_of
from stoker.prompts.loading import ModelFiles
from stoker.runtime.recent import Recent
from stoker.runtime.tasks import Tasks, in_daemon_thread
from stoker.scheduling.admission import Gate
from stoker.scheduling.bookings import Replica
from stoker.scheduling.mirror import CacheMirror
from stoker.scheduling.placer import Placer
from stoker.wire.reports import ServerInfo
from stoker_router.fleet.keyers import Keyers
from stoker_router.fleet.kv_follower import KvFollower
from stoker_router.fleet.warmed import RecentlyWarmed
from stoker_router.fleet.worker import Identity, Worker
from stoker_router.metrics import Metrics, ReplicaMetrics, children
from stoker_router.observe.account import Account
from stoker_router.settings import Settings

log = logging.getLogger(__name__)

_UNKNOWN_CACHE_TOKENS = 500_000
_TOKENIZER_RETRY_SECONDS = 300
_DEMAND_SECONDS = 15
_MOST_GRAMMARS = 4096


@dataclass(slots=True, eq=False)
class Target:
    worker: Worker
    #: None when the worker has only one.
    rank: int | None
    replica: Replica
    metrics: ReplicaMetrics
    reports_cache: bool
    mirror: CacheMirror | None = None
    follower: asyncio.Task[None] | None = None
    #: The engine remembers a grammar that it could not compile, and fails it at once from then on.
    failed_grammars: Recent[str] = field(default_factory=lambda: Recent(_MOST_GRAMMARS))
    #: The grammars that it has been seen to serve, or has been warmed with.
    grammars: Recent[str] = field(default_factory=lambda: Recent(_MOST_GRAMMARS))
    warmed_prefixes: set[int] = field(default_factory=set)

    def note_compiled(self, digest: str) -> bool:
        """Returns whether that was known."""
        was_known = digest in self.grammars
        self.grammars.add(sys.intern(digest))
        return was_known


class Pool:
    def __init__(
        self,
        identity: Identity,
        settings: Settings,
        metrics: Metrics,
        keyers: Keyers,
        warmed: RecentlyWarmed,
    ):
        self.model = identity.info.served_model_name
        self.identity = identity
        self.placer = Placer(settings.policy, settings.max_index_blocks)
        self.gate: Gate[Any] = Gate(self.placer)
        self.account = Account(self.model, metrics, settings.max_index_blocks, monotonic())
        self.placer.index.on_loss = self.account.history.lose
        self.keyer = ModelFiles().keyer()
        #: Set once the tokenizer has loaded, or has failed to.
        self.keyer_settled = asyncio.Event()
        #: Where what is learned with this tokenizer is kept; empty while there is none.
        self.hot_scope = ""
        #: Seconds without any replica.
        self.empty_for = 0.0
        self._demand: dict[str, float] = {}
        self.targets: dict[str, Target] = {}
        self.keys_counted = children(metrics.keys, [self.model])
        self._metrics = metrics
        self._mirror_budget = settings.max_index_blocks
        self._tasks = Tasks()
        self._keyers = keyers
        self._warmed = warmed
        self._keyed_like = identity.info
        self._loading = self._tasks.start(self._load_keyer(identity.info))
        metrics.watch_model(self.model, self.placer, self.gate.queue)

    def tend(self, seconds: float) -> None:
        """Call every `seconds`."""
        self.placer.learn()
        self.account.turn(monotonic())
        self.empty_for = 0 if self.targets else self.empty_for + seconds
        in_flight = dict.fromkeys(self._demand, 0.0)
        waiting = len(self.gate.queue) / max(len(self.targets), 1)
        for target in self.targets.values():
            group = target.worker.group
            in_flight[group] = in_flight.get(group, 0) + target.replica.own_active + waiting
        for group, now in in_flight.items():
            before = self._demand.get(group, 0.0)
            self._demand[group] = before + (now - before) * min(seconds / _DEMAND_SECONDS, 1)
            self._metrics.demand.labels(self.model, group).set(self._demand[group])

    def join(self, worker: Worker, info: ServerInfo) -> list[Target]:
        if _key_sources(info) != _key_sources(self._keyed_like):  # a rollout has changed them
            self._keyed_like = info
            self._loading.cancel()
            self._loading = self._tasks.start(self._load_keyer(info))
        joined = []
        for name, rank in info.replicas(worker.name).items():
            replica = self.placer.add(name, info.max_total_num_tokens or _UNKNOWN_CACHE_TOKENS)
            metrics = ReplicaMetrics(self._metrics, self.model, self.placer, replica)
            target = Target(worker, rank, replica, metrics, info.enable_cache_report)
            self.targets[name] = target
            joined.append(target)
            for warmed in self._warmed.of(name, monotonic()):
                self.note_warmed(target, warmed)
            if info.kv_events:
                target.mirror = CacheMirror(self.placer.index, replica, self.model)
                follower = KvFollower(
                    worker.upstream.host, info.kv_events, rank or 0, target.mirror, metrics
                )
                target.follower = self._tasks.start(follower.run())
        for other in self.targets.values():
            if other.mirror is not None:
                other.mirror.budget = self._mirror_budget // len(self.targets)
        self._measure_capacity()
        return joined

    def note_warmed(self, target: Target, warmed: Warmed) -> None:
        for prefix in warmed.prefixes:
            self.placer.index.record(target.replica.bit, prefix)
            target.warmed_prefixes.add(hash((prefix.tokens, *prefix.blocks[-1:])))
        for digest in warmed.grammars:
            target.note_compiled(digest)

    def leave(self, target: Target) -> None:
        name = target.replica.name
        if target.follower:
            target.follower.cancel()
        del self.targets[name]
        self.placer.remove(name)
        self._measure_capacity()
        self._metrics.forget(model=self.model, replica=name)

    async def close(self) -> None:
        self._metrics.forget(model=self.model)
        await self._tasks.stop()

    def _measure_capacity(self) -> None:
        fills = (self.placer.index.fill(target.replica.bit) for target in self.targets.values())
        history = self.account.history
        history.capacity = sum(capacity for _, capacity in fills) or history.capacity

    async def _load_keyer(self, info: ServerInfo) -> None:
        while True:
            try:
                self.keyer = await in_daemon_thread(self._keyers.for_engine, info)
                self.hot_scope = scope_of(info)
                self.account.check_tokens_at, self.account.last_check = 0, ""
                return
            except StokerError as error:
                log.warning("%s is keyed by text; give --tokenizer-path: %s", self.model, error)
            finally:
                self.keyer_settled.set()
            await asyncio.sleep(_TOKENIZER_RETRY_SECONDS)


def _key_sources(info: ServerInfo) -> object:
    return scope_of(info), info.chat_template, info.default_chat_template_kwargs
