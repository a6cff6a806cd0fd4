"""One engine's adapters: what it holds, and the steps that it is taking."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

import msgspec

from stoker.engine.client import AnswerError, EngineClient
from stoker.engine.upstream import UpstreamError
from stoker.wire.reports import ServerInfo, adapters_in
from stoker_operator.adapters.plan import EngineState, Step
from stoker_operator.warming.engine import USER_AGENT
from stoker_operator.warming.target import Target

log = logging.getLogger(__name__)

_LIST_SECONDS = 5
#: A load may begin with a download, and an unload waits for the adapter's requests.
_STEP_SECONDS = 540
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 5, 600
_LONGEST_MESSAGE = 300


class Failure(NamedTuple):
    """A step that an engine refused. It is tried again after a pause, which doubles each time."""

    path: str
    message: str
    pause: float
    retry_at: float


class _Refusal(msgspec.Struct):
    error_message: str


class AdapterEngine:
    """Lists, loads and unloads one engine's adapters."""

    def __init__(
        self, target: Target, info: ServerInfo, api_key: str | None, admin_key: str | None
    ) -> None:
        self.target = target
        self.info = info
        #: Paths by name. None while it does not answer.
        self.loaded: dict[str, str] | None = None
        self.failures: dict[str, Failure] = {}
        #: What it will hold after the steps under way, if there are any.
        self._expected: dict[str, str] | None = None
        self._client = EngineClient(target.url, api_key, USER_AGENT)
        self._admin = EngineClient(target.url, admin_key, USER_AGENT)

    async def observe(self) -> EngineState | None:
        expected = self._expected  # steps may end while the list is on its way
        try:
            async with asyncio.timeout(_LIST_SECONDS):
                self.loaded = adapters_in(await self._client.cards(), self.info)
        except (UpstreamError, TimeoutError):
            self.loaded = None
            return None
        return EngineState(
            self.target.name,
            self.info.adapter_slots,
            self.loaded if expected is None else expected,
            {name for name, failure in self.failures.items() if monotonic() < failure.retry_at},
            is_busy=expected is not None,
            is_gated=self.target.is_gated,
        )

    def expect(self, steps: Sequence[Step]) -> None:
        """It counts as busy from now until `end_steps`."""
        self._expected = expected = dict(self.loaded or {})
        for step in steps:
            if step.loads:
                expected[step.name] = step.path
            else:
                del expected[step.name]

    async def take(self, steps: Sequence[Step]) -> None:
        """Stops at a failure, since a later step may count on the slot."""
        for step in steps:
            if not await self._try(step):
                break

    def end_steps(self) -> None:
        self._expected = None

    def disconnect(self) -> None:
        self._client.disconnect()
        self._admin.disconnect()

    async def _try(self, step: Step) -> bool:
        verb = "load" if step.loads else "unload"
        try:
            async with asyncio.timeout(_STEP_SECONDS):
                if step.loads:
                    await self._admin.load_adapter(step.name, step.path)
                else:
                    await self._admin.unload_adapter(step.name)
        except (UpstreamError, TimeoutError) as error:
            before = self.failures.get(step.name)
            pause = min(2 * before.pause, _LONGEST_PAUSE_SECONDS) if before else 0
            pause = pause or _FIRST_PAUSE_SECONDS
            message = f"{self.target.name} did not {verb} {step.name}: {_cause_of(error)}"
            self.failures[step.name] = Failure(step.path, message, pause, monotonic() + pause)
            log.warning("%s", message)
            return False
        self.failures.pop(step.name, None)
        log.info("%sed %s on %s: %s", verb, step.name, self.target.name, step.reason)
        return True


def _cause_of(error: Exception) -> str:
    if isinstance(error, AnswerError):
        if error.status in (401, 403):
            return "both SGLang and Stoker need the same --admin-api-key for that"
        with suppress(msgspec.DecodeError):
            said = msgspec.json.decode(error.body, type=_Refusal).error_message
            return " ".join(said.split())[:_LONGEST_MESSAGE]
    return f"it {error}" if str(error) else "it did not answer in time"
