"""The leader's work on ModelAdapters. Without their CRD, it only keeps what Redis declares."""

import logging
from contextlib import suppress

import msgspec
from pydantic import ValidationError

from stoker.kube.api import Kube, KubeError
from stoker.kube.informer import Informer
from stoker_operator import writes
from stoker_operator.adapter_resource import KIND, PLURAL, ModelAdapter
from stoker_operator.adapters.keeper import Keeper
from stoker_operator.pods.releases import ReleaseFilter
from stoker_operator.resource import API_VERSION
from stoker_operator.status import adapter_status_of
from stoker_operator.warming.warmer import Warmer

log = logging.getLogger(__name__)


class AdapterController:
    """Gives the keeper the resources and the pods, and writes back where each adapter is."""

    def __init__(self, kube: Kube, keeper: Keeper, warmer: Warmer, own: ReleaseFilter) -> None:
        self.resources = Informer(kube, kube.path(API_VERSION, PLURAL), "", _read)
        self._kube = kube
        self._keeper = keeper
        self._warmer = warmer
        self._own = own
        self._seen: list[ModelAdapter] = []

    async def place_forever(self) -> None:
        await self._warmer.wait_for_first_look()
        while True:
            await self._place()
            await self._keeper.wait_for_next_round()

    async def _place(self) -> None:
        resources, declared = [], None
        if self.resources.listed.is_set() and self._own.is_ready.is_set():
            listed = filter(None, self.resources.items.values())
            resources = [each for each in listed if self._own.owns(each.metadata.labels)]
            declared = {each.metadata.name: each.adapter for each in resources}
        await self._keeper.catalog.refresh(declared)
        await self._keeper.step(self._warmer.running())
        self._seen = resources

    async def update_statuses(self) -> None:
        for seen in self._seen:
            current = self.resources.items.get(seen.metadata.name)
            if not current or current.metadata != seen.metadata:
                continue
            status = adapter_status_of(
                current, *self._keeper.placement_of(current.adapter), writes.now()
            )
            if status != current.status:
                await writes.set_status(self._kube, PLURAL, current.metadata, status)
                for problem in set(status.problems[:1]) - set(current.status.problems):
                    with suppress(KubeError):
                        await writes.warn_of_resource(self._kube, KIND, current.metadata, problem)


def _read(raw: msgspec.Raw) -> ModelAdapter | None:
    try:
        return ModelAdapter.model_validate_json(bytes(raw))
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        log.warning("a ModelAdapter has a %s that this release cannot read; it is left out", where)
        return None
