"""The headers that the router adds to answers: the request's id, rate limits and CORS."""

import logging

import pytest
from openai import AsyncOpenAI

from stoker.errors import StokerError
from stoker_router.settings import Settings
from tests.support import CHAT, as_tenant, chat, inference, until

PAGE = "https://app.example.com"
ALLOW = "access-control-allow-origin"


async def test_every_answer_has_an_id_of_its_own(bed):
    served, _ = await bed.fleet(max_payload_size=1000)
    bodies = chat(), chat(stream=True), chat(model="absent"), b"{", chat("a" * 1000)
    replies = [await served.post(body) for body in bodies] + [await served.get("/absent")]
    assert [reply.status for reply in replies] == [200, 200, 404, 400, 413, 404]
    assert len({reply.headers["x-request-id"] for reply in replies}) == len(replies)


@pytest.mark.parametrize(
    ("given", "is_kept"), [("a" * 128, True), ("a" * 129, False), ("é", False)]
)
async def test_a_clients_own_id_comes_back_if_it_is_plain(bed, given, is_kept):
    served, _ = await bed.fleet()
    (answered,) = (await served.post(chat(), headers={"x-request-id": given})).headers.getall(
        "x-request-id"
    )
    assert (answered == given) is is_kept


@pytest.mark.slow
async def test_the_id_that_the_sdk_shows_is_in_the_log(bed, caplog):
    served, _ = await bed.fleet(access_log=True)
    caplog.set_level(logging.INFO)
    async with AsyncOpenAI(base_url=f"{served.url}/v1", api_key="a") as client:
        answer = await client.chat.completions.create(**chat())
    (line,) = await until(lambda: [r.fields for r in caplog.records if r.message == "request"])
    assert line["client_id"] == answer._request_id


async def test_a_limited_tenant_is_told_what_it_has_left(bed, tmp_path):
    (keys := tmp_path / "keys.yaml").write_text(
        "tenants:\n  a: {keys: [limited], requests_per_minute: 2, tokens_per_minute: 100}\n"
        "  b: {keys: [free]}\n"
    )
    served, _ = await bed.fleet(keys_file=str(keys))
    bodies = chat(), chat(stream=True), chat()
    first, stream, refused = [await served.post(body, **as_tenant("limited")) for body in bodies]
    left = [each.headers["x-ratelimit-remaining-requests"] for each in (first, stream, refused)]
    assert (left, refused.status) == (["1", "0", "0"], 429)
    limits = [first.headers[f"x-ratelimit-limit-{what}"] for what in ("requests", "tokens")]
    assert limits == ["2", "100"]
    used = first.json["usage"]["total_tokens"]
    assert 100 - used <= int(first.headers["x-ratelimit-remaining-tokens"]) < 100
    assert 0 < int(first.headers["x-ratelimit-reset-requests"].removesuffix("s")) <= 30
    free = await served.post(chat(), **as_tenant("free"))
    assert not [name for name in free.headers if name.startswith("x-ratelimit")]


def preflight(served, origin):
    asked = {"origin": origin, "access-control-request-headers": "authorization,content-type"}
    return served.post(None, CHAT, method="OPTIONS", headers=asked)


@pytest.mark.parametrize("listed", [PAGE, "HTTPS://App.example.com/", "*"])
async def test_a_listed_origin_may_read_answers_streams_and_errors(bed, listed):
    served, _ = await bed.fleet(cors_allowed_origins=(listed,), client_key=("k",))
    replies = [await preflight(served, PAGE)]
    assert "authorization" in replies[0].headers["access-control-allow-headers"]
    for body, key in [(chat(), "k"), (chat(stream=True), "k"), (chat(), "wrong")]:
        replies.append(await served.post(body, headers={"origin": PAGE, "x-api-key": key}))
    assert [reply.status for reply in replies] == [200, 200, 200, 401]
    assert [reply.headers.getall(ALLOW) for reply in replies] == [[PAGE]] * 4


@pytest.mark.parametrize("listed", [(), (PAGE,)])
async def test_any_other_origin_may_not(bed, listed):
    served, replica = await bed.fleet(cors_allowed_origins=listed)
    asked = await preflight(served, f"{PAGE}.example.org")
    answer = await served.post(chat(), headers={"origin": f"{PAGE}.example.org"})
    assert asked.status >= 400 and ALLOW not in {*asked.headers, *answer.headers}
    assert "origin" not in inference(replica)[0].headers  # SGLang would allow any


@pytest.mark.parametrize("origin", ["app.example.com", f"{PAGE}/chat", "https://*.example.com"])
def test_what_no_browser_would_send_is_not_an_origin(origin):
    with pytest.raises(StokerError, match="--cors-allowed-origins"):
        Settings(cors_allowed_origins=(origin,))
