"""The client port. It is an allow-list: no other route of the engine can be reached."""

from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web

from stoker.wire.apis import APIS, Api
from stoker_router.auth import ClientKeys
from stoker_router.call import Call
from stoker_router.deliver import deliver
from stoker_router.dispatch import Dispatcher
from stoker_router.errors import RouterError, json_response
from stoker_router.fleet import Fleet
from stoker_router.intake import Intake
from stoker_router.metrics import Metrics
from stoker_router.settings import Settings

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class ClientRoutes:
    def __init__(
        self, settings: Settings, fleet: Fleet, intake: Intake, dispatcher: Dispatcher, metrics: Metrics
    ) -> None:
        self.draining = False
        self.open_requests = 0
        self._settings = settings
        self._fleet = fleet
        self._intake = intake
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._keys = ClientKeys(filter(None, settings.client_key or [settings.api_key]))

    def application(self) -> web.Application:
        app = web.Application(client_max_size=self._settings.max_payload_size)
        routes: list[tuple[str, str, Handler]] = [
            *(("POST", api.path, partial(self._infer, api)) for api in APIS),
            ("GET", "/v1/responses/{id}", partial(self._stored_response, "")),
            ("POST", "/v1/responses/{id}/cancel", partial(self._stored_response, "/cancel")),
            ("GET", "/v1/models", self._models),
            ("GET", "/v1/models/{model:.+}", self._model),
            ("GET", "/model_info", self._model_info),
            ("GET", "/get_model_info", self._model_info),
        ]
        for method, path, handler in routes:
            app.router.add_route(method, path, self._guarded(handler))
        app.router.add_get("/health", self._health)
        app.router.add_route("*", "/{anything:.*}", self._guarded(self._refuse))
        return app

    def _guarded(self, handler: Handler) -> Handler:
        async def guarded(request: web.Request) -> web.StreamResponse:
            self.open_requests += 1
            try:
                self._keys.check(request.headers)
                response = await handler(request)
            except RouterError as error:
                if "x-stoker-replica" not in error.headers:
                    self._metrics.rejected.labels(error.code).inc()
                response = error.response(request.path)
            finally:
                self.open_requests -= 1
            if self.draining:
                response.force_close()  # the next request should find another router
            return response

        return guarded

    async def _infer(self, api: Api, request: web.Request) -> web.StreamResponse:
        return await self._relay(request, await self._intake.inference(api, request))

    async def _stored_response(self, action: str, request: web.Request) -> web.StreamResponse:
        return await self._relay(request, self._intake.stored_response(request, action))

    async def _relay(self, request: web.Request, call: Call) -> web.StreamResponse:
        attempt = await self._dispatcher.open(call)
        try:
            return await deliver(request, attempt, self._settings.idle_timeout_secs)
        finally:
            self._dispatcher.close(attempt)

    async def _models(self, request: web.Request) -> web.Response:
        return json_response({"object": "list", "data": list(self._fleet.model_cards().values())})

    async def _model(self, request: web.Request) -> web.Response:
        name = request.match_info["model"]
        pool, _ = self._fleet.resolve(name)
        return json_response(pool.identity.cards.get(name) or pool.identity.cards.get(pool.model))

    async def _model_info(self, request: web.Request) -> web.Response:
        pool, _ = self._fleet.resolve(request.query.get("model"))
        return json_response(pool.identity.model_info)

    async def _health(self, request: web.Request) -> web.Response:
        if self.draining:
            return web.Response(status=503, text="shutting down\n")
        if not self._fleet.can_serve:
            return web.Response(status=503, text="no replica is ready\n")
        return web.Response(text="ok\n")

    async def _refuse(self, request: web.Request) -> web.Response:
        if any(request.path == api.path for api in APIS):
            raise RouterError(405, "method_not_allowed", "use POST", {"allow": "POST"})
        raise RouterError(404, "unknown_route", "Stoker does not serve this route")
