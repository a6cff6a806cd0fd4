"""One SGLang server: the calls that the router makes to it on its own account."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any, TypeVar

import msgspec
import orjson

from stoker.wire.reports import IS_BUSY, Loads, RankLoad, ServerInfo
from stoker_router.http.upstream import Upstream, UpstreamError
from stoker_router.proxy.exchange import Exchange

T = TypeVar("T")
_JSON = b"content-type: application/json\r\n"
_ONE_TOKEN = b'{"input_ids":[0],"sampling_params":{"max_new_tokens":1}}'
# What SGLang's frontend language and other clients read from `/model_info`.
_PUBLIC_MODEL_INFO = (
    "model_path", "tokenizer_path", "served_model_name", "is_generation", "model_type",
    "architectures", "preferred_sampling_params", "weight_version", "has_image_understanding",
    "has_audio_understanding",
)  # fmt: skip


class _Tokens(msgspec.Struct):
    tokens: list[int]


@dataclass(frozen=True, slots=True)
class Identity:
    info: ServerInfo
    model_info: dict[str, Any]
    #: The entries of `/v1/models` by id: the model and its adapters.
    cards: dict[str, dict[str, Any]]


class Worker:
    def __init__(self, name: str, url: str, api_key: str | None) -> None:
        #: Stays the same when the server is replaced, so that the new one inherits its prefixes.
        self.name = name
        self.upstream = Upstream(url)
        self.credentials = b"authorization: Bearer %b\r\n" % api_key.encode() if api_key else b""
        self.identity: Identity | None = None
        self.exchanges: set[Exchange] = set()
        #: When it last finished an answer, ran a batch, or had nothing to do.
        self.progress_at = monotonic()
        self.failures_in_a_row = 0
        #: Its pod is being deleted or evicted, so no request is to blame if it dies.
        self.is_leaving = False
        #: The workload that it belongs to, which is scaled as one.
        self.group = ""
        self._aborts: set[asyncio.Task[None]] = set()

    def silent_for(self) -> float:
        heard = (exchange.heard_at for exchange in self.exchanges if exchange.has_output)
        return monotonic() - max(self.progress_at, max(heard, default=0))

    async def identify(self) -> Identity:
        info = await self._get(b"/server_info", ServerInfo)
        model_info = await self._get(b"/model_info", dict[str, Any])
        cards = (await self._get(b"/v1/models", dict[str, Any])).get("data") or ()
        # `created` is the time of the call, and would make every identity look new.
        by_id = {card["id"]: card | {"created": 0} for card in cards if "id" in card}
        public = {name: model_info[name] for name in _PUBLIC_MODEL_INFO if name in model_info}
        return Identity(info, public, by_id)

    async def is_ready(self) -> bool:
        """`/health` would generate a token, and takes longest when the engine is busiest."""
        status, _ = await self.upstream.fetch(b"GET", b"/ready", self.credentials)
        return status < 500

    async def answers(self) -> bool:
        with suppress(UpstreamError, TimeoutError):
            async with asyncio.timeout(1):
                return await self.is_ready()
        return False

    async def loads(self) -> list[RankLoad]:
        return (await self._get(b"/v1/loads", Loads)).loads

    async def can_generate(self) -> bool:
        """A dead scheduler can sit behind a healthy-looking server. A full queue is not death."""
        embeds = self.identity is not None and self.identity.info.is_embedding
        try:
            status, answer = await self._post(b"/encode" if embeds else b"/generate", _ONE_TOKEN)
        except UpstreamError:
            return False
        return status < 500 or bool(IS_BUSY.search(answer.decode(errors="replace")))

    async def tokenize(self, request: dict[str, Any]) -> list[int] | None:
        with suppress(UpstreamError, TimeoutError, msgspec.MsgspecError, OverflowError):
            async with asyncio.timeout(30):
                _, answer = await self._post(b"/v1/tokenize", msgspec.json.encode(request))
            return msgspec.json.decode(answer, type=_Tokens).tokens
        return None

    def abort(self, request_id: str) -> None:
        """Some engine versions decode on after a hang-up."""
        task = asyncio.create_task(self._abort(request_id))
        self._aborts.add(task)
        task.add_done_callback(self._aborts.discard)

    async def close(self) -> None:
        await asyncio.gather(*self._aborts)
        self.upstream.close_idle(older_than=-1)

    async def _abort(self, request_id: str) -> None:
        with suppress(UpstreamError, TimeoutError):
            async with asyncio.timeout(2):
                await self._post(b"/abort_request", orjson.dumps({"rid": request_id}))

    async def _post(self, path: bytes, body: bytes) -> tuple[int, bytes]:
        return await self.upstream.fetch(b"POST", path, self.credentials + _JSON, body)

    async def _get(self, path: bytes, kind: type[T]) -> T:
        status, body = await self.upstream.fetch(b"GET", path, self.credentials)
        if status != 200:
            advice = "; check --api-key" if status == 401 else ""
            raise UpstreamError(f"answered {status} to {path.decode()}{advice}")
        try:
            return msgspec.json.decode(body, type=kind)
        except msgspec.DecodeError as error:
            raise UpstreamError(f"sent an unknown form of {path.decode()}: {error}") from None
