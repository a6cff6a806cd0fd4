"""A gateway knows servers by IP:PORT, and the scheduler knows replicas by name."""

from collections.abc import Set

from stoker.scheduling.placement import eligible_replicas
from stoker.wire.apis import Shape
from stoker_router.fleet.endpoint import Endpoint
from stoker_router.fleet.fleet import Fleet
from stoker_router.proxy.attempt import Attempt


def address_of(endpoint: Endpoint) -> str:
    return endpoint.worker.url.removeprefix("http://")


def replicas_at(addresses: Set[str], fleet: Fleet) -> list[str]:
    endpoints = (each for model in fleet.models.values() for each in model.endpoints.values())
    return [each.replica.name for each in endpoints if address_of(each) in addresses]


def fallbacks(attempt: Attempt, most: int) -> list[str]:
    """The idlest other servers that can take the request as it was edited for the chosen one."""
    call, chosen = attempt.call, attempt.endpoint
    if call.api.shape is Shape.RESPONSES:  # its id names the replica that stores it
        return []
    others = eligible_replicas(call.model.pool, attempt.lease.demand) & ~chosen.replica.bit
    endpoints = [
        each
        for each in call.model.endpoints.values()
        if each.replica.bit & others and each.rank == chosen.rank
    ]
    endpoints.sort(key=lambda each: each.replica.sequences)
    return [address_of(each) for each in endpoints[:most]]


def stand_in(attempt: Attempt, address: str) -> str | None:
    """The replica at this address that the attempt's request has reached, if it is a known one."""
    for each in attempt.call.model.endpoints.values():
        if address_of(each) == address and each.rank in (attempt.endpoint.rank, None):
            return each.replica.name
    return None
