"""`/drain?worker=NAME` on the admin port: PUT drains a worker, GET follows it, DELETE undoes it."""

from aiohttp import web

from stoker_router.fleet.fleet import Fleet
from stoker_router.fleet.monitor import Monitor
from stoker_router.handoff.handoff import Handoff
from stoker_router.http.errors import RouterError

_DEFAULT_SECONDS, _LONGEST_SECONDS = 120, 86_400


async def drain_route(fleet: Fleet, handoff: Handoff, request: web.Request) -> web.Response:
    monitor = _monitor_of(fleet, request.query.get("worker", ""))
    if request.method == "PUT":
        handoff.orders.drain(monitor.worker.name, _seconds(request))
    elif request.method == "DELETE":
        if monitor.worker.is_leaving:
            raise RouterError(409, "worker_leaving", "its pod is being deleted")
        handoff.orders.undo(monitor.worker.name)
    if request.method != "GET":
        handoff.tick()
    return web.json_response(handoff.describe(monitor))


def _monitor_of(fleet: Fleet, worker: str) -> Monitor:
    """By its name, which in Kubernetes is its pod's, or by its URL."""
    for monitor in fleet.monitors.values():
        if worker.rstrip("/") in (monitor.worker.name, monitor.worker.url):
            return monitor
    known = ", ".join(sorted(fleet.monitors)[:20]) or "none"
    raise RouterError(404, "worker_not_found", f"no such worker; this router has {known}")


def _seconds(request: web.Request) -> float:
    try:
        if (
            0
            <= (seconds := float(request.query.get("seconds", _DEFAULT_SECONDS)))
            <= _LONGEST_SECONDS
        ):
            return seconds
    except ValueError:
        pass
    raise RouterError(400, "invalid_seconds", f"`seconds` is a number from 0 to {_LONGEST_SECONDS}")
