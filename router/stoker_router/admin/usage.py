"""`/usage.json?since=DAY&until=DAY` on the admin port: the ledger, which holds every router's."""

import msgspec
from aiohttp import web

from stoker.errors import StokerError
from stoker.ledger.rows import days_between
from stoker.ledger.store import LedgerStore
from stoker.registry.store import UnavailableError
from stoker_router.http.errors import RouterError


async def usage_route(ledger: LedgerStore | None, request: web.Request) -> web.Response:
    if ledger is None:
        problem = "usage is kept in Redis, and this router was started without --redis-url"
        raise RouterError(404, "no_ledger", problem)
    try:
        days = days_between(request.query.get("since"), request.query.get("until"))
    except StokerError as error:
        raise RouterError(400, "invalid_days", str(error)) from None
    try:
        report = await ledger.report(days)
    except UnavailableError as error:
        raise RouterError(503, "ledger_unavailable", str(error)) from None
    return web.Response(body=msgspec.json.encode(report), content_type="application/json")
