"""How the API server and Redis refuse."""

import asyncio
import json

import pytest
from aiohttp import web
from redis.exceptions import ReadOnlyError

from stoker.kube.api import Kube, KubeError
from stoker.kube.informer import Informer
from stoker.runtime.redis import connect, disconnect
from stoker.runtime.service import serving
from stoker_sim.ports import free_ports

pytestmark = pytest.mark.slow  # the Kubernetes client takes a second to import


@pytest.fixture
async def api_server(tmp_path, monkeypatch):
    """A stand-in that takes the token `fresh`, and a kubeconfig for it."""

    async def answer(request):
        if request.headers["authorization"] != "Bearer fresh":
            return web.Response(status=401)
        if request.path == "/busy":
            return web.Response(status=429, headers={"retry-after": "30"})
        event = {"type": "ERROR", "object": {"code": int(request.path[1:])}}
        return web.Response(text=json.dumps(event) + "\n")

    application = web.Application()
    application.router.add_get("/{path}", answer)
    async with serving(application, "127.0.0.1", 0) as port:

        def log_in_with(token):
            config = {
                "current-context": "a",
                "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
                "clusters": [{"name": "a", "cluster": {"server": f"http://127.0.0.1:{port}"}}],
                "users": [{"name": "a", "user": {"token": token}}],
            }
            (tmp_path / "config").write_text(json.dumps(config))

        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
        log_in_with("expired")
        kube = await Kube.connect(None)
        log_in_with("fresh")
        with pytest.raises(KubeError, match="401"):
            await kube.call("GET", "/busy")
        yield kube
        await kube.close()


async def test_a_token_is_read_again_after_a_401_and_retry_after_is_kept(api_server):
    with pytest.raises(KubeError, match="429") as refusal:
        await api_server.call("GET", "/busy")
    assert refusal.value.retry_after == 30


async def test_a_watch_that_ends_in_an_error_is_a_failure_unless_it_is_only_too_old(api_server):
    await Informer(api_server, "/410", "", bytes)._watch("1")
    with pytest.raises(KubeError, match="500"):
        await Informer(api_server, "/500", "", bytes)._watch("1")


@pytest.mark.redis
async def test_a_connection_to_a_demoted_redis_is_dropped(redis):
    client = await asyncio.to_thread(connect, redis.url)
    before = await client.client_id()
    await client.replicaof("127.0.0.1", free_ports(1)[0])
    with pytest.raises(ReadOnlyError):
        await client.execute("SET", "a", "b")
    assert await client.client_id() != before
    await disconnect(client)
