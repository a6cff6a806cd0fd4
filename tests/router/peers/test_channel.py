import asyncio
from pathlib import Path
from tempfile import TemporaryDirectory

from stoker_router.peers.channel import Seat
from stoker_router.router import Router
from stoker_router.settings import Settings
from tests.router.peers import test_several_routers as with_redis
from tests.support import Served, until


async def test_without_redis_a_routers_processes_share_placements_and_load(bed, keyer):
    replicas = await bed.replicas(4)
    folder = Path(bed.enter_context(TemporaryDirectory()))  # a socket's path must be short
    settings = Settings(worker_urls=tuple(each.url for each in replicas), port=0)
    both = []
    for number in range(2):
        router = await asyncio.to_thread(Router, settings, Seat(folder, number, 2))
        both.append(Served(bed.session, await bed.enter_async_context(router)))
    await until(lambda: all(each.metric("peer_routers") == 1 for each in both))
    await with_redis.test_routers_share_placements_and_load((*both, replicas), keyer)
