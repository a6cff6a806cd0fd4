"""What an engine's answers mean for warming. Its errors echo the input, so none is passed on."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

from stoker.engine.client import AnswerError, EngineClient
from stoker.engine.upstream import ShortageError, UnreachableError, UpstreamError
from stoker.prompts.blocks import pack
from stoker.prompts.dialect import Dialect
from stoker.wire.pairs import NO_TRANSFER
from stoker.wire.reports import RankLoad, Role, ServerInfo

USER_AGENT = "stoker-warm"
# The engine gives up on a grammar after 10,000 steps: 50 s when it is idle, and minutes under load.
_CALL_SECONDS = 540
_READY_SECONDS = 5


class EngineDownError(Exception):
    """The connection to the engine could not be made, or broke."""

    def __init__(self, in_flight: bool) -> None:
        #: False when it was gone before the call.
        self.in_flight = in_flight


class EngineUnavailableError(Exception):
    """The engine cannot be warmed now, whatever the item."""


class ItemRefusedError(Exception):
    """The engine will not take this item."""


def takes_prefixes(info: ServerInfo) -> bool:
    """A decode worker has no cache. Before 1.0, a prefill worker caches only for a partner."""
    return info.role is Role.WHOLE or (info.role is Role.PREFILL and Dialect.of(info).is_v1)


class Engine:
    """An `EngineClient` whose every failure is one of the three errors above."""

    def __init__(self, client: EngineClient) -> None:
        self._client = client
        self._info: ServerInfo | None = None

    async def answers(self) -> bool:
        return await self._client.answers(_READY_SECONDS)

    async def info(self) -> ServerInfo:
        try:
            async with _sorting_errors():
                self._info = await self._client.server_info()
                return self._info
        except ItemRefusedError:
            raise EngineUnavailableError("the server does not answer like SGLang") from None

    async def tokens(self, chat: Mapping[str, Any]) -> bytes:
        async with _sorting_errors():
            return pack(await self._client.tokens_of(chat))

    async def send(self, path: str, body: Mapping[str, Any], rank: int | None) -> int:
        """The cached tokens, as far as the route reports them."""
        if self._info and not takes_prefixes(self._info):
            body = {**body, **NO_TRANSFER}
        elif self._info and self._info.role is Role.PREFILL and "max_tokens" in body:
            body = {**body, "max_tokens": 1}  # without a partner, it refuses to write more
        async with _sorting_errors():
            try:
                return await self._client.generate(path, body, rank)
            except AnswerError as error:
                # Alone, a decode worker makes up the first token. By then the grammar is compiled.
                if "bootstrap_host" in body and b"Grammar accept_token failed" in error.body:
                    return 0
                raise

    async def load(self) -> RankLoad:
        """Of the first rank. Empty where the engine does not say."""
        with suppress(ItemRefusedError, IndexError):
            async with _sorting_errors():
                return (await self._client.loads())[0]
        return RankLoad()


@asynccontextmanager
async def _sorting_errors() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_CALL_SECONDS):
            yield
    except TimeoutError:
        raise EngineUnavailableError("the engine does not answer") from None
    except AnswerError as error:
        raise _refusal(error.status, error.body) from None
    except ShortageError as error:
        raise EngineUnavailableError(str(error)) from None
    except UpstreamError as error:
        was_sent = error.was_sent if isinstance(error, UnreachableError) else True
        raise EngineDownError(in_flight=was_sent) from None


def _refusal(status: int, body: bytes) -> Exception:
    if status == 401:
        return EngineUnavailableError("the engine refuses the key")
    if status in (429, 503):
        return EngineUnavailableError("the engine is busy")
    if b"Grammar preprocessing timed out" in body:
        return ItemRefusedError("compiling it timed out")
    if b"Failed to compile" in body:
        return ItemRefusedError("it does not compile")
    return ItemRefusedError(f"the engine answered {status}{' with an error' * (status == 200)}")
