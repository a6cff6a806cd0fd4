"""What SGLang does under flags and on routes that differ from the usual."""

import asyncio
import json

import pytest
from aiohttp import web

from stoker.runtime.service import serving
from stoker.wire.kv_events import END_OF_REPLAY
from stoker_sim.scheduler import Hardware
from tests.support import CHAT, MODEL, chat, inference, request_for, text, until

pytestmark = pytest.mark.slow
RESPONSES = "/v1/responses"


@pytest.mark.parametrize(
    ("stream", "status", "message"),
    [
        (False, 400, "503: The request queue is full."),
        (True, 503, "The request is aborted by a higher priority request."),
        (True, 503, "Request waiting timeout reached."),
    ],
)
async def test_an_overload_that_responses_disguises_is_retried(bed, stream, status, message):
    served, *replicas = await bed.fleet(2)
    body = request_for(RESPONSES, text(1), stream=stream)
    name = (await served.post(body, RESPONSES)).replica
    busy, other = sorted(replicas, key=lambda replica: replica.url != name)
    busy.faults.error, busy.faults.message = status, message
    assert (await served.post(body, RESPONSES)).replica == other.url


async def test_a_replica_that_turns_low_priorities_away_is_busy_and_not_dead(bed):
    served, replica = await bed.fleet()
    replica.faults.error = 503
    replica.faults.message = "The request is aborted by a higher priority request."
    worker = served.router.fleet.monitors[replica.url].worker
    await worker.test_generation(patience=30)
    assert worker.generates
    replica.faults.message = "The scheduler has crashed."
    await worker.test_generation(patience=30)
    assert not worker.generates


async def test_usage_that_the_engine_sends_by_default_is_left_alone(bed):
    (replica,) = await bed.replicas(server_info={"stream_response_default_include_usage": True})
    await (await bed.router([replica])).post(chat(stream=True))
    assert "stream_options" not in json.loads(inference(replica)[0].body)


async def test_an_adapter_is_asked_for_in_the_form_that_the_engine_runs(bed):
    (replica,) = await bed.replicas(model="s3://models/base")
    replica.adapters = {"legal"}
    served = await bed.router([replica])
    for name in ("legal", "s3://models/base:legal"):
        assert (await served.post(chat(model=name))).status == 200
        assert json.loads(inference(replica)[-1].body)["model"] == "s3://models/base:legal"


async def test_a_replay_that_loses_batches_on_the_way_is_asked_for_again(bed, monkeypatch):
    (replica,) = await bed.replicas(kv_events=True)
    for number in range(12):
        await bed.direct(replica).post(chat(text(number)))
    publisher = replica.ranks[0].publisher
    send, sent = publisher._replay.send_multipart, []

    async def lossy(frames):
        sent.append(frames)
        if len(sent) % 5 or frames[3] == END_OF_REPLAY:
            await send(frames)

    monkeypatch.setattr(type(publisher._replay), "send_multipart", _for(publisher._replay, lossy))
    served = await bed.router([replica])
    batches = "kv_event_batches_total"
    await until(lambda: served.metric(batches, kind="replayed") >= len(publisher.history) - 1)
    assert served.metric(batches, kind="lost") == 0


def _for(socket, replacement):
    """A method that is replaced for one socket only."""
    original = type(socket).send_multipart
    return lambda self, frames: replacement(frames) if self is socket else original(self, frames)


@pytest.mark.parametrize("kind", ["image", "video"])
async def test_media_is_keyed_by_its_content_and_never_fetched(bed, kind):
    fetched, site = [], web.Application()

    async def note(request):
        fetched.append(request.path)

    site.router.add_get("/{name}", note)
    served, *_ = await bed.fleet(4)
    async with serving(site, "127.0.0.1", 0) as port:

        async def reason(path, number):
            url, words = f"http://127.0.0.1:{port}/{number}", text(1, 200)
            parts = [
                {"type": f"{kind}_url", f"{kind}_url": {"url": url}},
                {"type": "text", "text": words},
            ]
            body = chat(parts) if path == CHAT else {"text": words, f"{kind}_data": url}
            return (await served.post(body, path)).headers["x-stoker-reason"]

        for path in (CHAT, "/generate"):
            assert [await reason(path, n) == "cached" for n in (1, 2, 1)] == [False, False, True]
    assert (fetched, served.metric("keys_total", model=MODEL, kind="tokens")) == ([], 6)


@pytest.mark.parametrize(("prefix", "branch", "replicas"), [(3000, 20, 1), (70, 3000, 4)])
async def test_a_fork_stays_with_its_prefix_unless_spreading_is_faster(
    bed, prefix, branch, replicas
):
    fleet = await bed.replicas(4, hardware=Hardware())
    served = await bed.router(fleet)
    await served.post(request_for("/generate", shared := text(0, prefix), tokens=0), "/generate")
    for replica in fleet:
        replica.faults.pause_after = 0
    bodies = (request_for("/generate", f"{shared} {text(n, branch)}", stream=True) for n in "abcd")
    replies = asyncio.gather(*(served.post(body, "/generate") for body in bodies))
    await until(lambda: sum(len(replica.generations) for replica in fleet) == 4)
    for replica in fleet:
        replica.resume()
    assert len({reply.replica for reply in await replies}) == replicas
