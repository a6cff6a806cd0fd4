"""A relay to the real API server that can fail in the ways that networks do."""

import asyncio
import json
import os
import ssl
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import yaml
from aiohttp import web

from stoker.runtime.service import serving


class Relay:
    def __init__(self, session, server):
        self.session, self.server = session, server
        #: pass, down, hang, or for watches: drop, mute, gone.
        self.mode = "pass"
        self.writes = []
        self.lists = 0

    async def handle(self, request):
        if self.mode == "hang":
            await asyncio.Future()
        is_watch = "watch" in request.query
        if self.mode == "down":
            request.transport.abort()
            return web.Response()
        if request.method != "GET":
            self.writes.append(request.path)
        self.lists += "limit" in request.query
        headers = {"content-type": request.content_type}
        async with self.session.request(
            request.method,
            self.server + request.raw_path,
            data=await request.read(),
            headers=headers,
        ) as upstream:
            if not is_watch:
                return web.Response(status=upstream.status, body=await upstream.read())
            response = web.StreamResponse()
            await response.prepare(request)
            async for data in upstream.content.iter_any():
                if self.mode in ("drop", "down"):
                    request.transport.abort()
                    break
                if self.mode in ("mute", "hang"):
                    await asyncio.Future()
                elif self.mode == "gone":
                    data = json.dumps({"type": "ERROR", "object": {"code": 410}}).encode() + b"\n"
                await response.write(data)
                if self.mode == "gone":
                    break
            return response


def _credentials():
    config = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())
    cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
    context = ssl.create_default_context(cafile=cluster["certificate-authority"])
    context.load_cert_chain(user["client-certificate"], user["client-key"])
    return cluster["server"], context


@asynccontextmanager
async def relayed(folder):
    """Yields the relay, with a kubeconfig that leads through it."""
    server, context = _credentials()
    connector = aiohttp.TCPConnector(ssl=context, limit=0)
    async with aiohttp.ClientSession(connector=connector) as session:
        relay = Relay(session, server)
        application = web.Application(
            client_max_size=2**24, handler_args={"handler_cancellation": True}
        )
        application.router.add_route("*", "/{path:.*}", relay.handle)
        async with serving(application, "127.0.0.1", 0) as port:
            relay.kubeconfig = folder / f"kubeconfig-{port}"
            relay.kubeconfig.write_text(json.dumps({
                "current-context": "c",
                "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
                "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{port}"}}],
                "users": [{"name": "u", "user": {}}],
            }))  # fmt: skip
            yield relay
