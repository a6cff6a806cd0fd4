"""The KV transfer between a simulated prefill replica and a simulated decode replica.

As in SGLang, the decode side calls the prefill side's bootstrap port and names a room, and the
prefill begins only when both have come. Either waits for ever for a partner that never comes.
Unlike SGLang, the decode side takes memory only once the prompt has arrived.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import orjson

from stoker.wire.pairs import NO_TRANSFER
from stoker_sim.generation import Generation


class TransferError(Exception):
    """The other side has gone."""


class Room(NamedTuple):
    """Where the two sides of a request meet."""

    host: str
    port: int
    number: int


def room_in(body: dict[str, Any], is_prefill: bool, answer_tokens: int | None) -> Room | None:
    """None for a request that one side runs alone. Raises `ValueError` as the engine refuses."""
    given = [body.get(f"bootstrap_{name}") for name in ("host", "port", "room")]
    host, port, number = (each[0] if isinstance(each, list) else each for each in given)
    if host == NO_TRANSFER["bootstrap_host"] or (
        is_prefill and not host and answer_tokens in (0, 1)
    ):
        return None
    if not host or number is None:
        raise ValueError("Disaggregated request received without bootstrap room id.")
    if (body.get("sampling_params") or body).get("n", 1) != 1:
        raise ValueError("Parallel sampling (n > 1) is not supported under PD disaggregation.")
    return Room(host, port or 0, number)


class _Partner(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


class Bootstrap:
    """A prefill replica's bootstrap port."""

    def __init__(self, port: int, tokens_per_second: float) -> None:
        self.port = port
        self._rate = tokens_per_second
        self._rooms: defaultdict[int, asyncio.Future[_Partner]] = defaultdict(asyncio.Future)

    async def start(self, host: str) -> None:
        self._server = await asyncio.start_server(self._admit, host, self.port, backlog=4096)
        self.port = self._server.sockets[0].getsockname()[1]

    def stop(self) -> None:
        self._server.close()
        while self._rooms:
            if (partner := self._rooms.popitem()[1]).done() and not partner.cancelled():
                partner.result().writer.close()

    async def prefill(self, room: Room, generation: Generation) -> None:
        """Wait for the decode side, compute the prompts, and send them."""
        with self._entered(room.number) as partner:
            reader, writer = await partner
            with closing(writer):
                await generation.run()
                jobs = generation.jobs
                await asyncio.sleep(sum(job.prompt_tokens for job in jobs) / self._rate)
                if reader.at_eof() or any(job.aborted for job in jobs):
                    raise TransferError
                writer.write(orjson.dumps([job.cached for job in jobs]) + b"\n")

    @contextmanager
    def _entered(self, number: int) -> Iterator[asyncio.Future[_Partner]]:
        try:
            yield self._rooms[number]
        finally:
            self._rooms.pop(number, None)

    async def _admit(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if (line := await reader.readline()) and not self._rooms[int(line)].done():
            self._rooms[int(line)].set_result(_Partner(reader, writer))
        else:
            writer.close()


async def receive(room: Room, generation: Generation) -> None:
    """The decode side's wait for its prompts."""
    for job in generation.jobs:
        job.namespace = str(room.number), str(id(job))  # it has no prefix cache
    try:
        reader, writer = await asyncio.open_connection(room.host, room.port)
        with closing(writer):
            writer.write(b"%d\n" % room.number)
            generation.cached_on_prefill = orjson.loads(await reader.readline())
    except (OSError, ValueError):
        raise TransferError from None
