"""The admin port: metrics and probes. No Ingress should lead here."""

from collections.abc import Callable

from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler

from stoker_router.metrics import Metrics


def admin_application(metrics: Metrics, is_ready: Callable[[], bool]) -> web.Application:
    async def live(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def ready(request: web.Request) -> web.Response:
        return (
            web.Response(text="ok\n")
            if is_ready()
            else web.Response(status=503, text="not ready\n")
        )

    app = web.Application()
    app.router.add_get("/metrics", make_aiohttp_handler(metrics.registry))
    app.router.add_get("/livez", live)
    app.router.add_get("/readyz", ready)
    return app
