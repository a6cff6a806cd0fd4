import asyncio

import openai
import pytest

from tests.engine.test_routing import converse
from tests.gateway import gateway_to
from tests.support import MODEL, until

pytestmark = pytest.mark.engine


async def test_through_envoy_the_openai_sdk_gets_answers_from_the_cache(bed, engines):
    served = await bed.router(engines, picker_port=0)
    gateway = await gateway_to(bed, served, engines)
    hits, replicas = await converse(gateway)
    assert replicas == set(engines) and hits == [True] * 10

    messages = [{"role": "user", "content": "Name three rivers."}]
    request = {"model": MODEL, "messages": messages, "max_tokens": 6, "temperature": 0}
    async with await asyncio.to_thread(
        openai.AsyncOpenAI, base_url=f"{gateway.url}/v1", api_key="-"
    ) as client:
        whole = await client.chat.completions.create(**request)
        chunks = [
            each async for each in await client.chat.completions.create(**request, stream=True)
        ]
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert streamed == whole.choices[0].message.content != ""
    await until(lambda: served.metric("tenant_requests_total", outcome="ok") == 17)
    assert served.metric("first_token_seconds_count") == 1
