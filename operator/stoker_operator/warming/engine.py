"""The calls that warming makes. An engine's errors echo the input, so none is passed on."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import aiohttp
import msgspec

from stoker.prompts.blocks import pack
from stoker.wire.reports import Loads, RankLoad, ServerInfo

USER_AGENT = "stoker-warm"


class EngineDownError(Exception):
    """The connection to the engine could not be made, or broke."""

    def __init__(self, in_flight: bool) -> None:
        #: False when it was gone before the call.
        self.in_flight = in_flight


class EngineUnavailableError(Exception):
    """The engine cannot be warmed now, whatever the item."""


class ItemRefusedError(Exception):
    """The engine will not take this item."""


def open_session(api_key: str | None) -> aiohttp.ClientSession:
    key = {"authorization": f"Bearer {api_key}"} if api_key else {}
    return aiohttp.ClientSession(
        # The engine closes an idle connection after 5 s, which would look like a crash.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        headers={"user-agent": USER_AGENT, "content-type": "application/json"} | key,
        timeout=aiohttp.ClientTimeout(total=600, sock_connect=2),
    )


class Engine:
    """A client for one SGLang server."""

    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session = session
        self._url = url

    async def is_up(self) -> bool:
        limit = aiohttp.ClientTimeout(total=5, sock_connect=1)
        try:
            async with self._session.get(f"{self._url}/ready", timeout=limit) as answer:
                return answer.status < 500
        except (aiohttp.ClientError, OSError):
            return False

    async def info(self) -> ServerInfo:
        try:
            return msgspec.convert(await self._call("GET", "/server_info"), ServerInfo)
        except (ItemRefusedError, msgspec.ValidationError):
            raise EngineUnavailableError("the server does not answer like SGLang") from None

    async def tokens(self, chat: Mapping[str, Any]) -> bytes:
        answer = await self._call("POST", "/v1/tokenize", chat)
        return pack(answer.get("tokens") or [])

    async def send(self, path: str, body: Mapping[str, Any], rank: int | None) -> int:
        """The cached tokens, as far as the route reports them."""
        if rank is not None:
            body = {**body, "routed_dp_rank": rank}
        answer = await self._call("POST", path, body)
        meta = answer.get("meta_info") or {}
        if (finish := meta.get("finish_reason") or {}).get("type") == "abort":
            raise _fault(finish.get("status_code") or 503, str(finish.get("message")))
        if any(choice.get("finish_reason") == "abort" for choice in answer.get("choices", ())):
            raise _fault(503, "")
        return int(meta.get("cached_tokens") or 0)

    async def load(self) -> RankLoad:
        """Of the first rank. Empty where the engine does not say."""
        with suppress(ItemRefusedError, msgspec.ValidationError, IndexError):
            return msgspec.convert(await self._call("GET", "/v1/loads"), Loads).loads[0]
        return RankLoad()

    async def _call(self, method: str, path: str, body: Mapping[str, Any] | None = None) -> Any:
        data = body and json.dumps(body)
        try:
            async with self._session.request(method, self._url + path, data=data) as response:
                status, text = response.status, await response.text(errors="replace")
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            raise EngineDownError(in_flight=False) from None
        except TimeoutError:
            raise EngineUnavailableError("the engine does not answer") from None
        except (aiohttp.ClientError, OSError):
            raise EngineDownError(in_flight=True) from None
        try:
            answer = json.loads(text)
        except ValueError:
            answer = None
        if status != 200 or not isinstance(answer, dict) or "error" in answer:
            raise _fault(status, text)
        return answer


def _fault(status: int, text: str) -> Exception:
    if status == 401:
        return EngineUnavailableError("the engine refuses the key")
    if status in (429, 503):
        return EngineUnavailableError("the engine is busy")
    if "Grammar preprocessing timed out" in text:
        return ItemRefusedError("compiling it timed out")
    if "Failed to compile" in text:
        return ItemRefusedError("it does not compile")
    return ItemRefusedError(f"the engine answered {status}{' with an error' * (status == 200)}")
