"""The client port's health routes. None needs a key, and none calls an engine."""

from stoker_router.fleet.fleet import Fleet
from stoker_router.http.errors import Response, json_response
from stoker_router.http.server import Handler, Request, Server


class Health:
    """`/health`, and the three routes that probes written for sglang-router call."""

    def __init__(self, server: Server, fleet: Fleet) -> None:
        self._server = server
        self._fleet = fleet

    def routes(self) -> dict[bytes, tuple[bytes, Handler]]:
        return {
            b"/health": (b"GET", self._health),
            b"/health_generate": (b"GET", self._health),
            b"/readiness": (b"GET", self._readiness),
            b"/liveness": (b"GET", self._liveness),
        }

    async def _health(self, request: Request) -> Response:
        problem = self._problem()
        return json_response({"status": problem or "ok"}, 503 if problem else 200)

    async def _readiness(self, request: Request) -> Response:
        if problem := self._problem():
            return json_response({"status": "not ready", "reason": problem}, 503)
        monitors = self._fleet.monitors.values()
        healthy = sum(monitor.is_healthy for monitor in monitors)
        return json_response(
            {"status": "ready", "healthy_workers": healthy, "total_workers": len(monitors)}
        )

    async def _liveness(self, request: Request) -> Response:
        return Response(200, b"content-type: text/plain\r\n", b"OK")

    def _problem(self) -> str | None:
        if self._server.draining:
            return "shutting down"
        return None if self._fleet.can_serve else "no replica is ready"
