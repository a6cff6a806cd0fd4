"""A tenant's key may change the schemas that the keys file gives it, and nothing else."""

import asyncio

import pytest

from stoker.client import Client
from stoker.errors import StokerError
from stoker_cli.main import run
from stoker_router.tenancy.keys_file import parse
from tests.support import as_tenant

KEYS = """
format: 1
tenants:
  search: {keys: [s], schemas: [query, search-*]}
  billing: {keys: [b], schemas: invoice}
  plain: {keys: [p]}
"""
SCHEMA = {"type": "null"}


@pytest.fixture
async def served(bed, tmp_path):
    (keys := tmp_path / "keys.yaml").write_text(KEYS)
    served, _ = await bed.fleet(keys_file=str(keys), admin_token="secret")
    await served.admin.post(SCHEMA, "/v1/schemas/invoice", **as_tenant("secret"))
    return served


@pytest.fixture(params=["client port", "admin port"])
def port(request, served):
    return served if request.param == "client port" else served.admin


async def test_a_team_pushes_deprecates_and_deletes_its_own_schemas(port, tmp_path, capsys):
    async def stoker(*words):
        flags = ["--url", port.url, "--admin-token", "s"]
        return await asyncio.to_thread(run, ["schema", *words, *flags])

    (file := tmp_path / "a.regex").write_text("[a-z]+")
    assert await stoker("push", "search-words", str(file), "--dry-run") == 0
    assert await stoker("push", "search-words", str(file)) == 0
    assert (await port.get("/v1/schemas/search-words/1", **as_tenant("p"))).json["kind"] == "regex"
    assert await stoker("deprecate", "search-words@1") == 0
    assert await stoker("delete", "search-words@1") == 0
    assert await stoker("push", "invoice", str(file), "--force") == 2
    assert "only its own schemas (query, search-*)" in capsys.readouterr().err

    def register():
        with Client(port.url, admin_url=port.url, admin_token="s") as client:
            return client.register_schema("query", SCHEMA).reference

    assert await asyncio.to_thread(register) == "query@1"


async def test_its_key_changes_nothing_else(served, port):
    before = (await served.admin.get("/v1/export", **as_tenant("secret"))).body
    writes = """schemas/invoice schemas/invoice/1/deprecate schemas/invoice/1 schemas/query2
        schemas/Query schemas/search schemas/query%2F..%2Finvoice schemas/search-%2F..%2Finvoice/1
        schemas schemas/ prefixes/query import quarantine/query"""
    for path in [*(f"/v1/{path}" for path in writes.split()), "/drain", "/workers"]:
        for method in ("POST", "DELETE", "PUT"):
            assert (await port.post(SCHEMA, path, method=method, **as_tenant("s"))).status >= 400
    for path in ("/v1/export", "/v1/prefixes", "/usage.json", "/workers"):
        assert (await port.get(path, **as_tenant("s"))).status in (401, 404)
    for key in ("p", "b", "wrong"):
        assert (await port.post(SCHEMA, "/v1/schemas/query", **as_tenant(key))).status >= 400
    assert (await served.admin.get("/v1/export", **as_tenant("secret"))).body == before


async def test_a_wildcard_has_a_limit_on_names(port, monkeypatch):
    monkeypatch.setattr("stoker_router.tenancy.ownership.MOST_NAMES", 2)
    pushes = [await port.post(SCHEMA, f"/v1/schemas/search-{n}", **as_tenant("s")) for n in "abca"]
    assert [push.status for push in pushes] == [201, 201, 403, 200]


@pytest.mark.parametrize("given", ["[a*b]", "'a, b'", "['']", "['${TEAM}']", "", "[a/b]"])
def test_what_is_no_schemas_name_is_refused_with_its_line(given):
    with pytest.raises(StokerError, match=r"line 4.*tenant a: schemas"):
        parse(f"tenants:\n  a:\n    keys: [k]\n    schemas: {given}\n")
