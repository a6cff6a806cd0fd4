"""One suite for both stores, and then what only one of them can do."""

import asyncio
import contextlib
import json
import shutil
import signal
import subprocess

import pytest

from stoker.registry.api import answer
from stoker.registry.records import RegistryError
from stoker.registry.service import Registry
from stoker.runtime.tasks import Tasks
from stoker.schemas.text import digest_of
from stoker.screening.screener import Screener
from stoker_bench.processes import Process
from stoker_bench.redis_server import RedisServer
from stoker_sim.ports import free_ports
from tests.core.schemas.models import INTEGER, STRING, closed
from tests.support import until

pytestmark = pytest.mark.slow


class Client:
    def __init__(self, registry):
        self.registry = registry

    async def __call__(self, method, path, body=b"", **query):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        try:
            status, document = await answer(self.registry, method, path, query, body)
        except RegistryError as error:
            return {"status": error.status, "message": str(error), "path": error.path}
        return json.loads(document) | {"status": status}

    async def push(self, name, schema, **query):
        return await self("POST", f"schemas/{name}", schema, **query)

    def knows(self, name, versions=1):
        record = self.registry.copy.records.get(f"schemas/{name}")
        return record and len(record.versions) == versions


@pytest.fixture
async def opener():
    async with contextlib.AsyncExitStack() as stack:

        async def open_at(redis_url=None, folder=None):
            registry = await asyncio.to_thread(Registry.open, redis_url, folder and str(folder))
            stack.push_async_callback(registry.close)
            stack.push_async_callback((tasks := Tasks()).stop)
            tasks.start(registry.copy.follow())
            await registry.copy.settled.wait()
            return Client(registry)

        yield open_at


@pytest.fixture(params=["folder", pytest.param("redis", marks=pytest.mark.redis)])
def place(request, tmp_path):
    if request.param == "redis":
        return {"redis_url": request.getfixturevalue("redis").url}
    return {"folder": tmp_path / "registry"}


async def test_versions_are_numbered_immutable_and_checked(opener, place):
    client = await opener(**place)
    first = await client.push("a", closed(why=STRING, answer=INTEGER))
    assert (first["status"], first["version"], first["warnings"]) == (201, 1, [])
    respelled = json.dumps(closed(why=STRING, answer=INTEGER), indent=2).replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        assert await client.push("a", respelled.encode(encoding)) == first | {"status": 200}
    assert (await client.push("a", closed(answer=INTEGER, why=STRING)))["version"] == 2
    refused = await client.push("a", narrower := closed(answer=STRING, why=STRING))
    assert (refused["status"], refused["path"]) == (409, "#/properties/answer/type")
    assert (await client.push("a", narrower, compatibility="NONE"))["version"] == 3
    assert (await client.push("A", narrower))["version"] == 1
    other = await opener(**place)
    for wanted in ("1", first["digest"]):
        assert list((await other("GET", f"schemas/a/{wanted}"))["schema"]["properties"]) == [
            "why",
            "answer",
        ]
    assert (await other("GET", "schemas/a/latest"))["version"] == 3
    assert [entry["name"] for entry in (await other("GET", "schemas"))["data"]] == ["A", "a"]


async def test_one_version_can_be_forced_or_tried_and_a_new_mode_is_announced(opener, tmp_path):
    client = await opener(folder=tmp_path)
    await client.push("a", INTEGER)
    export = await client.registry.export()
    assert "force" in (await client.push("a/dry-run", STRING))["message"]
    tried = await client.push("a/dry-run", STRING, compatibility="none")
    assert (tried["status"], tried["version"], tried["new"]) == (200, 2, True)
    assert await client.registry.export() == export
    forced = await client.push("a", STRING, force="true")
    assert forced["version"] == 2 and "it was forced" in forced["warnings"][0]
    assert (await client.push("a", {"type": "null"}))["status"] == 409
    switched = await client.push("a", {"type": "null"}, compatibility="none")
    assert "now none, for all later versions" in switched["warnings"][0]
    assert "not compared" in (await client.push("a", {"type": "boolean"}))["warnings"][0]


async def test_versions_of_the_first_release_keep_their_numbers_digests_and_texts(opener, tmp_path):
    link, wrapped = STRING | {"pattern": "^https://"}, {"name": "a", "schema": STRING}
    texts = {"link": json.dumps(link), "wrapped": json.dumps(wrapped)}
    versions = {
        name: {"version": 1, "kind": "json", "digest": digest_of(text), "text": text}
        for name, text in texts.items()
    }
    records = {
        f"schemas/{name}": {"format": 1, "revision": 1, "versions": [version]}
        for name, version in versions.items()
    }
    client = await opener(folder=tmp_path)
    await client("POST", "import", {"format": 1, "records": records})
    again = await client.push("link", link)
    assert (again["status"], again["version"]) == (200, 1)
    assert "another release" in again["warnings"][-1]
    assert (await client("GET", "schemas/link/1"))["schema"] == link
    assert json.loads(await client.registry.export())["records"] == records
    assert "wrapped@1" in (await client.push("wrapped", STRING))["message"]
    assert (await client.push("wrapped", STRING, force="true"))["version"] == 2


async def test_a_delete_needs_a_deprecation_and_leaves_its_number_taken(opener, place):
    client = await opener(**place)
    for number in (1, 2):
        await client.push("a", {"maximum": number})
    assert (await client("DELETE", "schemas/a/2"))["status"] == 409
    await client("POST", "schemas/a/2/deprecate")
    assert [(await client("GET", f"schemas/a/{v}"))["version"] for v in ("latest", 2)] == [1, 2]
    await client("DELETE", "schemas/a/2")
    assert [(await client("GET", f"schemas/a/{v}"))["status"] for v in (2, 3)] == [410, 404]
    assert (await client.push("a", {"maximum": 2}))["version"] == 3


async def test_writers_that_race_get_one_number_each_and_all_copies_agree(opener, place):
    clients = [await opener(**place) for _ in range(3)]
    pushes = (clients[n % 3].push("a", {"title": str(n // 2)}) for n in range(12))
    answers = await asyncio.gather(*pushes)
    assert sorted(a["version"] for a in answers if a["status"] == 201) == [1, 2, 3, 4, 5, 6]
    assert len({(a["version"], a["digest"]) for a in answers}) == 6
    await until(lambda: all(client.knows("a", 6) for client in clients))


async def test_an_export_comes_back_exactly_and_a_clash_changes_nothing(opener, place, tmp_path):
    source = await opener(folder=tmp_path / "source")
    await source.push("a", {"title": "é", "uniqueItems": True})
    await source.push("a", {})
    await source("POST", "schemas/a/2/deprecate")
    await source("DELETE", "schemas/a/2")
    await source.push("zip", rb"\d{5}", kind="regex")
    await source("POST", "prefixes/p", {"messages": [{"role": "system", "content": "Be brief."}]})
    export = await source.registry.export()
    client = await opener(**place)
    for _ in range(2):
        assert (await client("POST", "import", export))["records"] == 3
    assert await (await opener(**place)).registry.export() == export
    other = await opener(folder=tmp_path / "other")
    await other.push("zip", INTEGER)
    assert (await other("POST", "import", export))["status"] == 409 and not other.knows("a", 2)
    assert (
        "altered" in (await other("POST", "import", export.replace(b"brief", b"rude")))["message"]
    )


async def test_the_first_format_still_opens(opener, place, pytestconfig):
    export = await asyncio.to_thread(
        (pytestconfig.rootpath / "tests/core/registry/export-1.json").read_bytes
    )
    client = await opener(**place)
    await client("POST", "import", export)
    assert (await client("GET", "schemas/tags/1"))["schema"] == {"type": "array"}
    assert await client.registry.export() == export


@pytest.mark.parametrize(
    ("name", "body", "kind", "cause"),
    [
        ("..", b"{}", "json", "not a name"),
        ("a", b'{"a": 1, "a": 2}', "json", "twice"),
        ("a", b'{"maximum": NaN}', "json", "not a JSON value"),
        ("a", b'{"title": "\\ud800"}', "json", "not a JSON value"),
        ("a", b"[" * 50_000, "json", "deeper than 64"),
        ("a", b"\xe9{}", "json", "UTF-8"),
        ("a", b"(a", "regex", "not a valid regular"),
        ("a", b"(a{200}){200}", "regex", "unrolls"),
        ("a", b'start ::= "a"', "ebnf", "root"),
        ("a", b"root ::= missing", "ebnf", "missing"),
        ("a", b"{}", "xml", "json, regex, ebnf"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_bad_input_is_refused_with_its_cause(opener, tmp_path, name, body, kind, cause):
    refusal = await (await opener(folder=tmp_path)).push(name, body, kind=kind)
    assert refusal["status"] == 422 and cause in refusal["message"]


async def test_a_file_that_is_no_record_is_named_and_left_alone(opener, tmp_path, caplog):
    await (await opener(folder=tmp_path)).push("a", INTEGER)

    def meddle():
        record = tmp_path / "schemas/a.json"
        record.write_text(record.read_text(), "utf-8-sig", newline="\r\n")
        (tmp_path / "schemas/b.json").write_text("{}")

    await asyncio.to_thread(meddle)
    client = await opener(folder=tmp_path)
    assert (await client.push("a", {}))["version"] == 2
    assert (await client.push("b", {}))["status"] == 409 and "schemas/b is not a" in caplog.text


@pytest.mark.redis
@pytest.mark.parametrize("loss", ["nothing", "everything", "the last write"])
async def test_redis_killed_and_restarted_loses_no_acknowledged_version(
    opener, redis, tmp_path, loss
):
    durable = ["--appendonly", "yes", "--appendfsync", "always"] if loss == "nothing" else []
    with contextlib.closing(server := RedisServer("--dir", tmp_path, *durable)):
        await asyncio.to_thread(server.start)
        client = await opener(server.url)
        await client.push("a", {"maximum": 1})
        if loss == "the last write":
            await client.registry._store._redis.save()
        await client.push("a", {"maximum": 2})
        export = await client.registry.export()
        await asyncio.to_thread(server.process.kill)
        assert (await client("GET", "schemas/a/2"))["status"] == 200
        assert (await client.push("a", {"maximum": 3}))["status"] == 503
        await asyncio.to_thread(server.start)
        newcomer = await opener(server.url)
        await until(lambda: newcomer.knows("a", 2))
        assert await newcomer.registry.export() == export
        assert (await newcomer.push("a", {"maximum": 3}))["version"] == 3


@pytest.mark.redis
async def test_after_a_wipe_a_newcomer_cannot_take_a_lost_number(opener, redis):
    client = await opener(redis.url)
    await client.push("a", {"maximum": 1})
    await client.registry._store._redis.flushall()
    assert (await (await opener(redis.url)).push("a", {"maximum": 2}))["version"] == 2


@pytest.mark.redis
async def test_a_frozen_redis_leaves_known_schemas_working(opener, redis):
    client = await opener(redis.url)
    await client.push("a", {})
    redis.process.child.send_signal(signal.SIGSTOP)
    late = await opener(redis.url)
    assert [(await client("GET", f"schemas/{name}/1"))["status"] for name in "ab"] == [200, 503]
    redis.process.child.send_signal(signal.SIGCONT)
    await until(lambda: late.knows("a"))


@pytest.fixture
def secured(redis, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        ["openssl", *request.split(), "-keyout", key, "-out", certificate],
        check=True,
        capture_output=True,
    )
    (port,) = free_ports(1)
    tls = [
        "--tls-port",
        port,
        "--tls-cert-file",
        certificate,
        "--tls-key-file",
        key,
        "--tls-auth-clients",
        "no",
    ]
    with RedisServer("--requirepass", "p@ss", *tls):
        yield f"rediss://:p%40ss@127.0.0.1:{port}/2?ssl_ca_certs={certificate}"


@pytest.mark.redis
async def test_redis_with_tls_and_a_password(opener, secured, caplog):
    assert (await (await opener(secured)).push("a", {}))["status"] == 201
    refusal = await (await opener(secured.replace("p%40ss", "guess"))).push("a", {})
    assert refusal["status"] == 503 and "Authentication" in refusal["message"]
    assert "guess" not in caplog.text


@pytest.fixture
def sentinel(redis, tmp_path):
    (port,) = free_ports(1)
    (config := tmp_path / "sentinel.conf").write_text(
        f"bind 127.0.0.1\nport {port}\ndir {tmp_path}\n"
        f"sentinel monitor main 127.0.0.1 {redis.port} 1\n"
        "sentinel down-after-milliseconds main 500\nsentinel failover-timeout main 2000\n"
    )
    at_once = ["redis-cli", "-p", str(redis.port), "config", "set", "repl-diskless-sync-delay", "0"]
    subprocess.run(at_once, check=True, capture_output=True)
    with RedisServer("--dir", tmp_path, "--replicaof", "127.0.0.1", redis.port) as replica:
        replica.process.wait_until(lambda: "Finished with success" in replica.process.output())
        with Process("Sentinel", [shutil.which("redis-server"), config, "--sentinel"]) as process:
            process.wait_until(lambda: "+slave" in process.output())
            yield f"redis+sentinel://127.0.0.1:1,127.0.0.1:{port}/main"


@pytest.mark.redis
async def test_writes_follow_sentinel_to_the_new_primary(opener, redis, sentinel):
    client = await opener(sentinel)
    await client.push("a", {"maximum": 1})
    await asyncio.to_thread(redis.process.kill)

    async def pushed():
        return (await client.push("a", {"maximum": 2})).get("version")

    assert await until(pushed, 60) == 2


@pytest.mark.engine
async def test_a_trial_compile_refuses_what_the_static_checks_let_by(engine_dir, opener, tmp_path):
    client = await opener(folder=tmp_path)
    client.registry.screener = Screener(str(engine_dir / "bin/python"))
    relaxed = await client.push("a", {"type": "string", "pattern": "^[a-z]{1,200}$"})
    assert relaxed["status"] == 201 and "above 128" in relaxed["warnings"][0]
    refusal = await client.push("b", INTEGER | {"minimum": 3, "maximum": 1})
    assert refusal["status"] == 422 and "minimum greater than maximum" in refusal["message"]
