"""What the release stored opens whole."""

import asyncio
import json
import shutil

import jsonschema
import pytest
import yaml

from stoker.hot.items import HotGrammar, HotPrefix
from stoker.hot.store import HotStore, scope_of
from stoker.prompts.blocks import Partition, pack
from stoker.registry.service import Registry
from stoker.runtime.files import read_text
from stoker.runtime.redis import connect, disconnect
from stoker.wire.reports import ServerInfo
from stoker_bench.redis_server import RedisServer
from stoker_cli.main import run
from stoker_operator.registry.declarations import DeclarationReader
from stoker_operator.resource import SchemaRegistry
from stoker_router.tenancy.keys_file import parse
from tests.conftest import unavailable
from tests.promises.release import RECORDED, ROOT, holds, prompt, recorded

RECORDS = recorded("export.json")["records"]
TENANTS = recorded("tenants.json")


@pytest.fixture
def restored_redis(tmp_path):
    if not shutil.which("redis-server"):
        unavailable("redis-server is not on PATH")
    shutil.copy(RECORDED / "dump.rdb", tmp_path)
    with RedisServer("--dir", tmp_path) as server:
        yield server


@pytest.fixture(params=["folder", "export", pytest.param("redis", marks=pytest.mark.redis)])
def place(request, tmp_path):
    """The flags that name a registry of the release."""
    if request.param == "redis":
        return ["--redis-url", request.getfixturevalue("restored_redis").url]
    flags = ["--schemas-dir", str(tmp_path / "folder")]
    if request.param == "folder":
        shutil.copytree(RECORDED / "folder", tmp_path / "folder")
    else:
        assert run(["schema", "import", str(RECORDED / "export.json"), *flags]) == 0
    return flags


@pytest.mark.slow
def test_a_registry_opens_whole_and_gives_no_number_twice(place, tmp_path, capsys):
    capsys.readouterr()
    assert run(["schema", "export", *place]) == 0
    assert holds(json.loads(capsys.readouterr().out)["records"], RECORDS)
    second = json.loads(RECORDS["schemas/invoice"]["versions"][1]["text"])
    (file := tmp_path / "next.json").write_text(json.dumps(second | {"title": "Fourth"}))
    assert run(["schema", "push", "invoice", str(file), *place]) == 0
    assert capsys.readouterr().out.startswith("invoice@4 ")


@pytest.mark.redis
async def test_the_hot_set_opens(restored_redis):
    redis = connect(restored_redis.url)
    found = await HotStore(redis).load(scope_of(ServerInfo("smol", "tokenizer")))
    await disconnect(redis)
    shared = HotPrefix(pack(prompt(0)["input_ids"][:128]), Partition())
    assert {item for item, _ in found} == {shared, HotGrammar("regex", "[a-z ]+")}
    assert all(heat.uses > 0 for _, heat in found)


@pytest.mark.parametrize("name", TENANTS)
def test_a_keys_file_gives_the_same_tenants(name):
    found = parse(read_text(RECORDED / name))
    tenants = {key.hex(): [tenant, entry.model_dump()] for key, (tenant, entry) in found.items()}
    assert tenants.keys() == TENANTS[name].keys() and holds(tenants, TENANTS[name])


@pytest.mark.slow
def test_a_stored_resource_fits_the_definition():
    stored, _ = recorded("resource.json")["items"]
    (file,) = (ROOT / "charts/stoker/crds").glob("schemaregistr*")
    versions = {each["name"]: each for each in yaml.safe_load(file.read_text())["spec"]["versions"]}
    version = versions[stored["apiVersion"].partition("/")[2]]
    assert version["served"]
    jsonschema.validate(stored, version["schema"]["openAPIV3Schema"])


@pytest.mark.slow
async def test_a_stored_resource_declares_what_it_did(tmp_path):
    """With another digest, the operator would refuse each version as edited."""
    stored, config_map = recorded("resource.json")["items"]
    resource = SchemaRegistry.model_validate(stored)
    registry = await asyncio.to_thread(Registry.open, None, str(tmp_path))
    known = {resource.metadata.uid: resource.status.digests}
    try:
        maps = {"billing": config_map["data"]}
        declarations = await DeclarationReader(registry).read([resource], maps, known)
    finally:
        await registry.close()
    digests = {f"{d.key}@{n}": v.digest for d in declarations for n, v in d.versions.items()}
    assert digests == stored["status"]["digests"] and len(digests) == 3
