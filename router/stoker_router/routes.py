"""The client port's routes. They are an allow-list: no other route of the engine is reachable."""

import re
from collections.abc import Awaitable, Callable
from functools import partial
from urllib.parse import parse_qs, unquote

import orjson

from stoker.registry.api import answer
from stoker.registry.records import RegistryError
from stoker.registry.service import Registry
from stoker.wire.apis import APIS, Api
from stoker.wire.constraints import FIELDS as CONSTRAINT_FIELDS
from stoker_router import openapi
from stoker_router.auth import ClientKeys
from stoker_router.call import Call
from stoker_router.constrain import Constraints
from stoker_router.deliver import deliver
from stoker_router.dispatch import Dispatcher
from stoker_router.errors import Response, RouterError, json_response
from stoker_router.fleet import Fleet
from stoker_router.front import Front, Handler, Request
from stoker_router.intake import Intake
from stoker_router.metrics import Metrics
from stoker_router.settings import Settings
from stoker_router.structured.endpoint import Structured


class ClientRoutes:
    def __init__(
        self,
        settings: Settings,
        fleet: Fleet,
        intake: Intake,
        dispatcher: Dispatcher,
        metrics: Metrics,
        registry: Registry,
        constraints: Constraints,
    ) -> None:
        self.front = Front(self, settings.max_payload_size)
        self._fleet = fleet
        self._intake = intake
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._registry = registry
        self._constraints = constraints
        structured = Structured(registry, constraints, intake, dispatcher, metrics)
        description = openapi.document()
        page = Response(
            200, b"content-type: text/html; charset=utf-8\r\n", openapi.page(description)
        )
        self._keys = ClientKeys(filter(None, settings.client_key or [settings.api_key]))
        self._open: dict[bytes, tuple[bytes, Handler]] = {
            b"/health": (b"GET", self._health),
            b"/openapi.json": (b"GET", partial(_fixed, json_response(description))),
            b"/docs": (b"GET", partial(_fixed, page)),
        }
        self._fixed: dict[bytes, tuple[bytes, Handler]] = {
            **{api.path.encode(): (b"POST", partial(self._infer, api)) for api in APIS},
            b"/v1/structured": (b"POST", structured.handle),
            b"/v1/models": (b"GET", self._models),
            b"/model_info": (b"GET", self._model_info),
            b"/get_model_info": (b"GET", self._model_info),
        }
        # A pattern's groups, percent-decoded, are the first arguments of its handler.
        self._patterns: list[tuple[bytes, bytes, Callable[..., Awaitable[Response | None]]]] = [
            (rb"/v1/responses/([^/]+)()", b"GET", self._stored_response),
            (rb"/v1/responses/([^/]+)(/cancel)", b"POST", self._stored_response),
            (rb"/v1/models/(.+)", b"GET", self._model),
            (rb"/v1/(schemas(?:/[^/]+){0,2})", b"GET", self._schemas),
        ]

    def admit(self, request: Request) -> Handler:
        if not (route := self._open.get(request.path)):
            self._keys.check(request.headers)
            route = self._fixed.get(request.path) or self._by_pattern(request.path)
        method, handler = route
        if request.method != method and (request.method, method) != (b"HEAD", b"GET"):
            allowed = b"allow: %b\r\n" % method
            raise RouterError(405, "method_not_allowed", f"use {method.decode()}", allowed)
        return handler

    def refusal(self, path: bytes, error: RouterError) -> Response:
        if b"x-stoker-replica" not in error.headers:
            self._metrics.rejected.labels(error.code).inc()
        return error.response(path)

    def _by_pattern(self, path: bytes) -> tuple[bytes, Handler]:
        for pattern, method, handler in self._patterns:
            if match := re.fullmatch(pattern, path):
                return method, partial(handler, *map(unquote, match.groups()))
        raise RouterError(404, "unknown_route", "Stoker does not serve this route")

    async def _infer(self, api: Api, request: Request) -> Response | None:
        body = await self._intake.parse(request)
        constraint = None
        if api.computes and not CONSTRAINT_FIELDS.isdisjoint(body.fields):
            constraint = await self._constraints.apply(api.shape, body)
        call = await self._intake.call(api, request, body)
        call.constraint = constraint
        del body
        return await self._relay(request, call)

    async def _schemas(self, path: str, request: Request) -> Response:
        try:
            status, body = await answer(self._registry, "GET", path)
        except RegistryError as error:
            raise RouterError.of(error) from None
        return json_response(orjson.Fragment(body), status)

    async def _stored_response(self, name: str, action: str, request: Request) -> Response | None:
        return await self._relay(request, self._intake.stored_response(request, name, action))

    async def _relay(self, request: Request, call: Call) -> Response | None:
        attempt = await self._dispatcher.open(call)
        # No other replica will be tried, and a stream may last for minutes.
        call.body, request.body = None, b""
        try:
            return await deliver(request.client, attempt)
        finally:
            self._dispatcher.close(attempt)

    async def _models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": list(self._fleet.model_cards().values())})

    async def _model(self, name: str, request: Request) -> Response:
        pool, _ = self._fleet.resolve(name)
        return json_response(pool.identity.cards.get(name) or pool.identity.cards.get(pool.model))

    async def _model_info(self, request: Request) -> Response:
        (model, *_) = parse_qs(request.query[1:].decode(errors="replace")).get("model", [None])
        pool, _ = self._fleet.resolve(model)
        return json_response(pool.identity.model_info)

    async def _health(self, request: Request) -> Response:
        if self.front.draining:
            return json_response({"status": "shutting down"}, 503)
        if not self._fleet.can_serve:
            return json_response({"status": "no replica is ready"}, 503)
        return json_response({"status": "ok"})


async def _fixed(response: Response, request: Request) -> Response:
    return response
