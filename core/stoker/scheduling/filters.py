"""Which replicas can serve a request. To add a rule, write a filter and list it in `FILTERS`.

A filter gets the distinct `Capabilities` in a pool, not each replica, so a large fleet costs no
more than a small one. It always keeps at least one: the router may be mistaken, and the engine then
serves the request, or says in its own words why not.
"""

from collections.abc import Callable

from stoker.scheduling.demand import Demand
from stoker.scheduling.replica import Capabilities

Filter = Callable[[Demand, list[Capabilities]], list[Capabilities]]


def serves_route(demand: Demand, candidates: list[Capabilities]) -> list[Capabilities]:
    return [each for each in candidates if demand.route not in each.missing_routes] or candidates


def has_adapter(demand: Demand, candidates: list[Capabilities]) -> list[Capabilities]:
    """An engine loads an evicted adapter again on demand, though it no longer lists it."""
    return [each for each in candidates if demand.adapter in each.adapters] or candidates


def fits_context(demand: Demand, candidates: list[Capabilities]) -> list[Capabilities]:
    """A prompt that seems to fit nowhere goes to the largest context."""
    needed = min(demand.context_tokens, max(each.context_tokens for each in candidates))
    return [each for each in candidates if each.context_tokens >= needed]


FILTERS: tuple[Filter, ...] = (serves_route, has_adapter, fits_context)


def capable(demand: Demand, candidates: list[Capabilities]) -> list[Capabilities]:
    for keep in FILTERS:
        candidates = keep(demand, candidates)
    return candidates
