"""A client that knows what each answer must be, word for word."""

import asyncio
import random
import socket
from collections.abc import AsyncIterator
from itertools import islice
from time import monotonic
from typing import Any

import aiohttp
import orjson

from stoker.prompts.blocks import TOKEN_BYTES
from stoker.prompts.keyer import Keyer
from stoker.wire.apis import CHAT, COMPLETIONS, GENERATE, MESSAGES, Api
from stoker.wire.stream import StreamScanner
from stoker.wire.usage import usage_of_answer
from stoker_bench.chaos.parts import KEYS, Part
from stoker_bench.chaos.receipts import Receipt
from stoker_bench.model import MODEL
from stoker_bench.workloads.base import Request, Span, Words
from stoker_sim.generation import filler, filler_words

WHOLE = "whole"
ROUTER_DOWN = "its router was down"
HUNG_UP = "the client left on purpose"
ALLOWED = (WHOLE, ROUTER_DOWN, HUNG_UP)
_HANG_SECONDS = 60


def small_socket(address: Any) -> socket.socket:
    """So that a slow reader soon holds the router back."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    return made


class Caller:
    """A client that sends random requests, sometimes slowly or rudely, and checks each answer."""

    def __init__(self, session: aiohttp.ClientSession, keyer: Keyer, words: Words, seed: str):
        self._session = session
        self._keyer = keyer
        self._words = words
        self._chance = random.Random(seed)
        self.receipts: list[Receipt] = []

    async def call(self, routers: list[Part], faults_so_far: int) -> str:
        """How it ended."""
        chance = self._chance
        router, api = chance.choice(routers), chance.choice([CHAT, COMPLETIONS, GENERATE, MESSAGES])
        (manner,) = chance.choices(
            ["plain", "reads slowly", "writes slowly", "leaves"], [7, 1, 1, 1]
        )
        shared, own = Span(chance.randrange(8) * 500, 300), Span(chance.randrange(10**9), 40, True)
        prompt = _prompt(api, self._words.text(shared, own))
        body = Request(0, lambda: prompt, tokens := chance.randint(5, 120), api).body(MODEL)
        if chance.random() < 0.3:
            body |= {"stream": False, "stream_options": None}
        team = (3 * faults_so_far + chance.randrange(3)) % (len(KEYS) - 1)
        key, began = KEYS[-1 if manner == "leaves" else team], monotonic()
        ending = await self._ending(router, api, body, manner, key)
        self.receipts.append(Receipt(key, router, began, monotonic(), tokens, ending == WHOLE))
        return ending

    async def _ending(
        self, router: Part, api: Api, body: dict[str, Any], manner: str, key: str
    ) -> str:
        began, limit = monotonic(), self._chance.random() if manner == "leaves" else _HANG_SECONDS
        try:
            async with asyncio.timeout(limit):
                status, answer = await self._post(router.url + api.path, body, manner, key)
        except TimeoutError:
            return HUNG_UP if manner == "leaves" else "it hung"
        except aiohttp.ClientError as error:
            await asyncio.sleep(0.2)
            if router.was_down(began - 1, monotonic()):
                return ROUTER_DOWN
            return f"its connection broke ({type(error).__name__})"
        if status != 200:
            return f"it failed before output: {status} {answer[:120]!r}"
        return self._judged(api, body, answer)

    async def _post(
        self, url: str, body: dict[str, Any], manner: str, key: str
    ) -> tuple[int, bytes]:
        raw = orjson.dumps(body)
        data = _dribbled(raw) if manner == "writes slowly" else raw
        headers = {"authorization": f"Bearer {key}"}
        async with self._session.post(url, data=data, headers=headers) as response:
            if manner == "reads slowly":
                await asyncio.sleep(2)
            return response.status, await response.read()

    def _judged(self, api: Api, body: dict[str, Any], answer: bytes) -> str:
        keyer = self._keyer
        prompt = keyer.tokens(keyer.prompts(api.shape, body)[0])
        tokens = body.get("max_tokens") or body["sampling_params"]["max_new_tokens"]
        expected = "".join(word for _, word in islice(filler(prompt, filler_words(keyer)), tokens))
        if body["stream"]:
            (scanner := StreamScanner(api.shape)).feed(answer)
            usage = scanner.usage
            data = (line[6:] for line in answer.splitlines() if line.startswith(b"data: {"))
            texts = [_text(orjson.loads(event)) for event in data]
            text = max(texts, key=len) if api is GENERATE else "".join(texts)
            if scanner.error and expected.startswith(text):
                return "its stream was not resumed"
            if not scanner.finished:
                return "it ended without its last event"
        else:
            text, usage = _text(orjson.loads(answer)), usage_of_answer(api.shape, answer)
        if text != expected:
            return "its text was wrong"
        is_counted = usage and (usage.prompt, usage.answer) == (len(prompt) // TOKEN_BYTES, tokens)
        return WHOLE if is_counted else "its usage was wrong"


def _prompt(api: Api, text: str) -> dict[str, Any]:
    if api in (CHAT, MESSAGES):
        return {"messages": [{"role": "user", "content": text}]}
    return {"text" if api is GENERATE else "prompt": text}


def _text(document: dict[str, Any]) -> str:
    """The text in an answer or an event of any route."""
    match document:
        case (
            {"text": str(text)}
            | {"choices": [{"text": str(text)}]}
            | {"choices": [{"delta": {"content": str(text)}} | {"message": {"content": str(text)}}]}
            | {"delta": {"text": str(text)}}
            | {"content": [{"text": str(text)}]}
        ):
            return text
    return ""


async def _dribbled(data: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(data), 200):
        yield data[start : start + 200]
        await asyncio.sleep(0.1)
