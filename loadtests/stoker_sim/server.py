"""SGLang's HTTP surface in front of simulated schedulers."""

import asyncio
import json
import socket
import time
import uuid
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple

import msgspec
import orjson
import zmq.asyncio
from aiohttp import web

from stoker.prompts.blocks import TOKEN_BYTES, unpack
from stoker.prompts.keyer import Keyer
from stoker.wire.apis import APIS, CHAT, COMPLETIONS, DETOKENIZE, TOKENIZE, Api, Shape, answer_limit
from stoker.wire.reports import Role
from stoker_sim.adapters import Adapters, adapter_of
from stoker_sim.answers import Answer, Choice, error_body
from stoker_sim.generation import Faults, Generation, fault_message, filler, filler_words
from stoker_sim.ports import free_ports
from stoker_sim.rank import Publisher, Rank
from stoker_sim.scheduler import Hardware
from stoker_sim.scores import as_scores
from stoker_sim.transfer import Bootstrap, Room, TransferError, receive, room_in

#: When a request reached the replica, by the machine's monotonic clock.
ARRIVAL_HEADER = "x-simulated-arrival"
_ARRIVAL = web.RequestKey("arrival", float)
_DEFAULT_ANSWER_TOKENS = 16


@dataclass(frozen=True, slots=True)
class ReplicaConfig:
    """What a simulated replica serves, and how it is set up."""

    model: str
    tokenizer_path: str
    chat_template: str | None = None
    hardware: Hardware = field(default_factory=Hardware)
    dp_size: int = 1
    role: Role = Role.WHOLE
    #: For the prefill side of a pair; by default a free one.
    bootstrap_port: int = 0
    context_tokens: int = 2_000_000
    #: Tokens in each event of a stream.
    stream_interval: int = 1
    kv_events: bool = False
    #: Each rank's port for events, then each rank's for replay; by default free ones.
    event_ports: tuple[int, ...] = ()
    cache_report: bool = True
    #: SGLang 0.5.18 and earlier have no `/ready`.
    has_ready: bool = True
    #: Send `ARRIVAL_HEADER`, so that a benchmark can tell how long any router held a request.
    stamps_arrival: bool = False
    api_key: str | None = None
    #: If given, adapters are loaded and unloaded with this key alone.
    admin_api_key: str | None = None
    #: How many LoRA adapters it keeps loaded, and how long each load stalls it.
    adapter_slots: int = 0
    adapter_load_seconds: float = 0.0
    keep_alive_secs: float = 5.0
    #: More fields for `/server_info`. They change nothing else.
    server_info: dict[str, Any] = field(default_factory=dict)
    #: How many requests to keep in `received`, for a test to look at.
    remember: int = 0


class Received(NamedTuple):
    """A request as it reached the replica."""

    path: str
    headers: dict[str, str]
    body: bytes


def _json(document: Any, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(document), status=status, content_type="application/json")


async def _stamp_arrival(request: web.Request, response: web.StreamResponse) -> None:
    response.headers[ARRIVAL_HEADER] = str(request[_ARRIVAL])


async def _stream(request: web.Request, events: list[bytes]) -> web.StreamResponse:
    response = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})
    await response.prepare(request)
    for event in events:
        await response.write(event)
    return response


class SimulatedReplica:
    """An HTTP server that answers as SGLang does, with simulated timing and caches."""

    def __init__(self, config: ReplicaConfig, keyer: Keyer) -> None:
        self.config = config
        self.faults = Faults()
        #: Paths that answer with a status of a test's choice; None hangs.
        self.broken_paths: dict[str, int | None] = {}
        self._adapters = Adapters(config.adapter_slots, self._stall_for_load)
        #: The next answers' text, in place of filler words.
        self.scripted: deque[str] = deque()
        #: The next streams' events, sent as they are. For what it cannot make, such as tool calls.
        self.scripted_events: deque[list[bytes]] = deque()
        self.received: deque[Received] = deque(maxlen=config.remember)
        self.generations: dict[str, Generation] = {}
        self.ranks: list[Rank] = []
        self.host, self.port = "127.0.0.1", 0
        #: Stands in for a readiness gate: only warming is told that the replica is ready.
        self.is_gated = False
        self._keyer = keyer
        self._words = filler_words(keyer)
        self._responses: dict[str, dict[str, Any]] = {}
        self._turns = count()
        # A transfer runs about as fast as a load from host memory.
        self.bootstrap = Bootstrap(config.bootstrap_port, config.hardware.host_load_rate)
        self._event_ports = list(config.event_ports)
        self._zmq: zmq.asyncio.Context | None = None

    @property
    def url(self) -> str:
        return (
            f"http://[{self.host}]:{self.port}"
            if ":" in self.host
            else f"http://{self.host}:{self.port}"
        )

    @property
    def adapters(self) -> Adapters:
        return self._adapters

    @adapters.setter
    def adapters(self, names: Iterable[str]) -> None:
        self._adapters.forget()
        for name in names:
            self._adapters.add(name)

    async def start(self, port: int = 0, host: str = "") -> None:
        """A replica that was stopped starts again on its old ports, with empty caches."""
        config = self.config
        self.host = host = host or self.host
        if config.kv_events:
            self._zmq = zmq.asyncio.Context()
            self._event_ports = self._event_ports or free_ports(2 * config.dp_size, adjacent=True)
        if config.role is Role.PREFILL:
            await self.bootstrap.start(host)
        ports = self._event_ports
        self.ranks = [
            Rank(
                number,
                replace(config.hardware, receives_kv=config.role is Role.DECODE),
                config.stream_interval,
                Publisher(self._zmq, host, *ports[number :: config.dp_size]) if self._zmq else None,
            )
            for number in range(config.dp_size)
        ]
        self._runner = web.AppRunner(
            self._application(),
            access_log=None,
            handler_cancellation=True,
            keepalive_timeout=config.keep_alive_secs,
            shutdown_timeout=0.01,
        )
        await self._runner.setup()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port or self.port), family=family, backlog=4096)
        self.port = listener.getsockname()[1]
        await web.SockSite(self._runner, listener, backlog=4096).start()

    async def stop(self) -> None:
        """Die at once, dropping every connection."""
        if not self.ranks:
            return
        for site in self._runner.sites:
            await site.stop()
        self.reset_connections()
        await self._runner.cleanup()
        if self.config.role is Role.PREFILL:
            self.bootstrap.stop()
        for rank in self.ranks:
            rank.close()
        if self._zmq:
            self._zmq.term()
        self.ranks, self._zmq = [], None
        self.adapters.forget()

    def reset_connections(self) -> None:
        for connection in self._runner.server.connections if self._runner.server else ():
            if connection.transport:
                connection.transport.abort()

    def resume(self) -> None:
        self.faults.pause_after = None
        for generation in self.generations.values():
            generation.resume()

    def _application(self) -> web.Application:
        app = web.Application(client_max_size=1 << 30, middlewares=[self._gate])
        if self.config.stamps_arrival:
            app.on_response_prepare.append(_stamp_arrival)
        for api in APIS:
            if api not in (TOKENIZE, DETOKENIZE):
                app.router.add_post(api.path, partial(self._infer, api))
        for paths, handler in (
            ("/ready" if self.config.has_ready else "", self._healthy),
            ("/health /health_generate", self._healthy),
            ("/server_info /get_server_info", self._server_info),
            ("/model_info /get_model_info", self._model_info),
            ("/v1/models", self._models),
            ("/v1/loads", self._loads),
            ("/v1/tokenize /tokenize", self._tokenize),
            ("/v1/detokenize /detokenize", self._detokenize),
            ("/flush_cache", self._flush),
            ("/abort_request", self._abort),
            ("/load_lora_adapter /unload_lora_adapter", self._change_adapters),
            ("/v1/responses/{id} /v1/responses/{id}/cancel", self._stored_response),
        ):
            for path in paths.split():
                app.router.add_route("*", path, handler)
        return app

    @web.middleware
    async def _gate(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        request[_ARRIVAL] = time.monotonic()
        if self.config.remember:
            headers = {name.lower(): value for name, value in request.headers.items()}
            self.received.append(Received(request.raw_path, headers, await request.read()))
        if request.path in self.broken_paths:
            status = self.broken_paths[request.path]
            return web.Response(status=await asyncio.Future[int]() if status is None else status)
        is_for_admins = request.path.endswith("_lora_adapter")
        key = (is_for_admins and self.config.admin_api_key) or self.config.api_key
        is_open = not key or request.path.startswith(("/health", "/ready"))
        if not is_open and request.headers.get("authorization") != f"Bearer {key}":
            return _json({"error": "Unauthorized"}, 401)
        try:
            return await handler(request)
        except ConnectionResetError:  # the client has gone
            return web.Response()

    async def _healthy(self, request: web.Request) -> web.Response:
        is_held_back = self.is_gated and request.headers.get("user-agent") != "stoker-warm"
        return web.Response(status=503 if is_held_back else 200)

    async def _server_info(self, request: web.Request) -> web.Response:
        config, hardware = self.config, self.config.hardware
        windowed = hardware.cache_tokens if hardware.sliding_window else None
        events = None
        if ports := self._event_ports:
            events = {
                "endpoint_port_base": ports[0],
                "replay_endpoint_port_base": ports[config.dp_size],
            }
        return _json(
            self._identity()
            | {
                "chat_template": config.chat_template,
                "dp_size": config.dp_size,
                "tp_size": 1,
                "pp_size": hardware.pipeline_stages,
                "page_size": hardware.page_size,
                "max_total_num_tokens": hardware.cache_tokens,
                "max_running_requests": hardware.max_running,
                "speculative_algorithm": "EAGLE" if hardware.eagle else None,
                "uses_mamba_radix_cache": hardware.state_grid > 0,
                "internal_states": [{"memory_usage": {"token_capacity_swa": windowed}}],
                "enable_hierarchical_cache": hardware.host_cache_tokens > 0,
                "hicache_ratio": hardware.host_cache_tokens / hardware.cache_tokens or None,
                "enable_cache_report": config.cache_report,
                "api_key": config.api_key,
                "kv_events": events,
                "disaggregation_mode": "null" if config.role is Role.WHOLE else config.role,
                "disaggregation_bootstrap_port": self.bootstrap.port,
                "enable_lora": config.adapter_slots > 0,
                "max_loaded_loras": config.adapter_slots or None,
                "version": "0.5.23",
            }
            | config.server_info
        )

    async def _model_info(self, request: web.Request) -> web.Response:
        return _json(self._identity() | {"is_generation": True})

    def _identity(self) -> dict[str, Any]:
        path = self.config.tokenizer_path
        return {"model_path": path, "tokenizer_path": path, "served_model_name": self.config.model}

    async def _models(self, request: web.Request) -> web.Response:
        name = self.config.model
        card = {"id": name, "object": "model", "created": 0, "owned_by": "sglang", "root": name}
        card |= {"parent": None, "max_model_len": self.config.context_tokens}
        paths = self.adapters.paths
        adapters = [
            card | {"id": each, "root": paths[each], "parent": name}
            for each in sorted(self.adapters)
        ]
        return _json({"object": "list", "data": [card, *adapters]})

    async def _change_adapters(self, request: web.Request) -> web.Response:
        body = await request.json()
        try:
            if request.path == "/load_lora_adapter":
                self.adapters.load(body["lora_name"], body["lora_path"])
                await asyncio.sleep(self.config.adapter_load_seconds)
            else:
                self.adapters.unload(body["lora_name"])
        except ValueError as error:
            return _json({"success": False, "error_message": str(error)}, 400)
        return _json({"success": True, "error_message": ""})

    def _stall_for_load(self) -> None:
        for rank in self.ranks:
            rank.stall(self.config.adapter_load_seconds)

    async def _loads(self, request: web.Request) -> web.Response:
        loads = []
        for rank in self.ranks:
            scheduler = rank.scheduler
            load = scheduler.load(rank.number)
            used = load.num_used_tokens
            loads.append(
                msgspec.structs.asdict(load)
                | {
                    "num_total_tokens": used + load.num_waiting_uncached_tokens,
                    "token_usage": used / load.max_total_num_tokens,
                    "gen_throughput": scheduler.decode_throughput,
                    "cache_hit_rate": 0.0,
                    "utilization": 0.0,
                }
            )
        return _json({"version": "0.5.23", "loads": loads})

    async def _tokenize(self, request: web.Request) -> web.Response:
        try:
            body = await request.json()
            ids = unpack(self._prompts(CHAT if "messages" in body else COMPLETIONS, body)[0])
        except Exception:
            return _json(error_body(Shape.CHAT, 400, "Either prompt or messages is needed."), 400)
        return _json({"tokens": ids, "count": len(ids)})

    async def _detokenize(self, request: web.Request) -> web.Response:
        try:
            return _json({"text": self._keyer.encoder.decode((await request.json())["tokens"])})
        except Exception:
            return _json(error_body(Shape.CHAT, 400, "tokens must be a list of integers."), 400)

    async def _flush(self, request: web.Request) -> web.Response:
        if any(rank.scheduler.jobs for rank in self.ranks):
            return web.Response(status=400, text="Flush cache failed.\n")
        for rank in self.ranks:
            rank.flush()
        return web.Response(text="Cache flushed.\n")

    async def _abort(self, request: web.Request) -> web.Response:
        prefix = (await request.json())["rid"]
        for name, generation in list(self.generations.items()):
            if name.startswith(prefix):
                generation.abort()
                del self.generations[name]
        return web.Response()

    async def _stored_response(self, request: web.Request) -> web.Response:
        if stored := self._responses.get(request.match_info["id"]):
            return _json(stored)
        return _json(error_body(Shape.RESPONSES, 404, "Response not found."), 404)

    def _prompts(self, api: Api, body: dict[str, Any]) -> list[bytes]:
        return [self._keyer.tokens(prompt) for prompt in self._keyer.prompts(api.shape, body)]

    async def _infer(self, api: Api, request: web.Request) -> web.StreamResponse:
        if self.scripted_events:
            return await _stream(request, self.scripted_events.popleft())
        try:
            body = json.loads(await request.read())
            prompts = self._prompts(api, body)
            if api.computes and (adapter := adapter_of(api.shape, body, self.config.model)):
                self.adapters.use(adapter)
            if not api.computes:
                return _json({"input_tokens": len(prompts[0]) // TOKEN_BYTES})
            answer, generation = self._prepare(api, request, body, prompts)
            room = self._room_in(api, body)
        except Exception as error:
            return _json(error_body(api.shape, 400, str(error)), 400)
        faults = self.faults if self.faults.only_on in await request.read() else Faults()
        if is_fatal := faults.die_on and faults.die_on in await request.read():
            self._dying = asyncio.create_task(self.stop())
        if faults.hang or is_fatal:
            await asyncio.Future()
        self.generations[answer.id] = generation
        abandoned = False
        try:
            if room and not faults.error and not await self._transfer(room, generation):
                faults = Faults(error=500, message="The KV transfer failed.")
            if body.get("stream"):
                return await generation.stream(request, faults)
            if status := faults.error:
                return _json(
                    error_body(api.shape, status, faults.message or fault_message(status)), status
                )
            await generation.whole(faults)
            if faults.cut_after is not None and request.transport:
                request.transport.close()
            return _json(as_scores(api, body, answer.whole()))
        except (asyncio.CancelledError, ConnectionResetError):
            abandoned = faults.ignore_disconnect
            raise
        finally:
            if api.shape is Shape.RESPONSES and self.config.remember:
                self._responses[answer.id] = answer.whole()
            if not abandoned:
                generation.abort()
                self.generations.pop(answer.id, None)

    def _room_in(self, api: Api, body: dict[str, Any]) -> Room | None:
        if (role := self.config.role) is Role.WHOLE:
            return None
        return room_in(body, role is Role.PREFILL, answer_limit(api.shape, body))

    async def _transfer(self, room: Room, generation: Generation) -> bool:
        """False if the other side has gone."""
        meet = self.bootstrap.prefill if self.config.role is Role.PREFILL else receive
        try:
            await generation.transfer(meet(room, generation))
        except TransferError:
            return False
        return True

    def _prepare(
        self, api: Api, request: web.Request, body: dict[str, Any], prompts: list[bytes]
    ) -> tuple[Answer, Generation]:
        name = (api.id_field and body.get(api.id_field)) or uuid.uuid4().hex
        if name in self.generations:
            raise ValueError(f"Duplicate request ID detected: {name}")
        if (previous := body.get("previous_response_id")) and previous not in self._responses:
            raise ValueError(f"Response with id '{previous}' not found.")
        answer = Answer(
            api.shape,
            name,
            body.get("model", "default"),
            [Choice(len(prompt) // TOKEN_BYTES) for prompt in prompts],
            is_batch=len(prompts) > 1,
            wants_usage=bool((body.get("stream_options") or {}).get("include_usage")),
            reports_cache=self.config.cache_report,
        )
        limit = answer_limit(api.shape, body)
        if self.scripted:
            first, *others = self.scripted.popleft().split(" ")
            script = [(self._words[0][0], word) for word in (first, *(f" {w}" for w in others))]
        else:
            length = (
                _DEFAULT_ANSWER_TOKENS if limit is None else min(limit, self.config.context_tokens)
            )
            script = list(islice(filler(prompts[0], self._words), length))
            limit = length
        if self.config.role is Role.PREFILL:
            limit = 0 if limit == 0 else 1
        rank = self._rank_for(api, request, body)
        generation = Generation(rank, answer, prompts, script[:limit])
        if limit is None or len(script) < limit:
            generation.finish_reason = "stop"
        sampling = body.get("sampling_params", body)
        for job in generation.jobs:
            total = job.prompt_tokens + job.answer_tokens
            if not job.prompt or total > self.config.context_tokens or not rank.scheduler.fits(job):
                raise ValueError(
                    f"The input ({job.prompt_tokens} tokens) does not fit the context length."
                )
            job.ignore_eos = isinstance(sampling, dict) and bool(sampling.get("ignore_eos"))
            if api.takes_salt:
                job.namespace = body.get("cache_salt") or "", body.get("extra_key") or ""
            if adapter := adapter_of(api.shape, body, self.config.model):
                job.namespace = job.namespace[0], f"{job.namespace[1]}:{adapter}"
        return answer, generation

    def _rank_for(self, api: Api, request: web.Request, body: dict[str, Any]) -> Rank:
        wanted = None if api.shape is Shape.MESSAGES else body.get("routed_dp_rank")
        if api.shape is not Shape.GENERATE:
            wanted = request.headers.get("x-data-parallel-rank", wanted)
        if wanted is None:
            return self.ranks[next(self._turns) % len(self.ranks)]
        if not 0 <= int(wanted) < len(self.ranks):
            raise ValueError(f"routed_dp_rank={wanted} out of range [0, {len(self.ranks)})")
        return self.ranks[int(wanted)]
