"""A real Envoy in front of a router's picker."""

import asyncio

from stoker_bench.envoy import extension, start_envoy
from tests.support import Http

#: Stands for a gateway's own choice of endpoints: the header x-subset becomes the subset hint.
_HINT = """
function envoy_on_request(request)
  local header = request:headers():get("x-subset")
  if header == nil then return end
  local addresses = {}
  for address in header:gmatch("[^,]+") do table.insert(addresses, address) end
  request:streamInfo():dynamicMetadata():set(
    "envoy.lb.subset_hint", "x-gateway-destination-endpoint-subset", addresses)
end
"""


def subset(*urls):
    return {"headers": {"x-subset": ",".join(url.removeprefix("http://") for url in urls) or ","}}


async def gateway_to(bed, served, workers):
    """`workers` are the gateway's pool, which need not be the router's."""
    hint = extension("filters.http.lua.v3.Lua", default_source_code={"inline_string": _HINT})
    urls = [getattr(worker, "url", worker) for worker in workers]
    envoy = start_envoy(served.router.picker_port, urls, [hint])
    url = await asyncio.to_thread(envoy.__enter__)
    bed.push_async_callback(asyncio.to_thread, envoy.__exit__, None, None, None)
    return Http(bed.session, url)
