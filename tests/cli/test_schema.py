import asyncio
import json

import pytest

from stoker_cli.main import run
from tests.core.schemas.models import Invoice

YAML = """\
type: object
properties:
  on: {enum: [yes, no, 2024-01-01, 1e3, null]}

  7: {title: é}
"""
JSON = (
    '{"type": "object", "properties": '
    '{"on": {"enum": ["yes", "no", "2024-01-01", 1000.0, null]}, "7": {"title": "é"}}}'
)


@pytest.fixture
def stoker(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(*words, files={}):  # noqa: B006
        for name, content in files.items():
            (tmp_path / name).write_bytes(
                content if isinstance(content, bytes) else content.encode()
            )
        return run(["schema", *words]), *capsys.readouterr()

    return command


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize(("name", "source"), [("a.YML", YAML), ("a.JSON", JSON), ("a", JSON)])
def test_a_file_gives_one_text_however_it_was_saved(stoker, name, source, encoding):
    saved = f"\n{source}\n".replace("\n", "\r\n").encode(encoding)
    assert stoker("show", name, files={name: saved}) == (0, json.dumps(json.loads(JSON)) + "\n", "")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", JSON.encode("latin-1"), "save it as UTF-8"),
        ("a.json", '{"type": "object",}', "line 1"),
        ("a.yaml", "a: [", "not valid YAML"),
        ("a.yaml", "type: a\ntype: b", "twice"),
        ("a.yaml", "items: &a {items: *a}", "a.yaml"),
        ("a.yaml", "", "JSON object"),
        ("json:Absent", None, "Absent"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(stoker, name, content, cause):
    status, printed, error = stoker(
        "lint", "--json", name, files={} if content is None else {name: content}
    )
    assert status == 2 and cause in error and name in json.loads(printed)["error"]["message"]


def test_a_pydantic_model_is_read_by_name(stoker):
    assert (
        stoker("show", "tests.core.schemas.models:Invoice")[1]
        == json.dumps(Invoice.model_json_schema()) + "\n"
    )


def test_exit_codes_and_json_fit_a_pipeline(stoker):
    files = {"old": '{"type": "array"}', "new": '{"type": "array", "uniqueItems": true}'}
    assert [
        stoker("lint", *words, files=files)[0] for words in (["old"], ["old", "--strict"], ["new"])
    ] == [0, 1, 1]
    status, printed, _ = stoker("check", "old", "new", "--json")
    assert (status, json.loads(printed)["path"]) == (1, "#/uniqueItems")
    assert stoker("check", "old", "new", "--mode", "forward")[:2] == (0, "compatible\n")


@pytest.mark.slow
def test_a_folder_is_managed_from_the_command_line(stoker, monkeypatch):
    monkeypatch.setenv("STOKER_SCHEMAS_DIR", "one")
    assert stoker("push", "a", "a.yaml", files={"a.yaml": YAML})[1].startswith("a@1 sha256:")
    assert stoker("push", "a", "b", files={"b": '{"type": "null"}'})[0] == 1
    stoker("push", "g", "g.ebnf", files={"g.ebnf": '\ufeffroot ::= "a"\r\n'})
    stoker("deprecate", "a@1")
    export = stoker("export")[1]
    monkeypatch.setenv("STOKER_SCHEMAS_DIR", "two")
    assert stoker("import", "e", files={"e": export.replace("\n", "\r\n").encode("utf-16")})[0] == 0
    assert stoker("list")[1] == "a [backward]: 1 (deprecated)\ng [backward]: 1\n"
    assert json.loads(stoker("get", "g")[1])["schema"] == 'root ::= "a"'
    assert stoker("export")[1] == export


async def test_it_reaches_a_router_through_its_admin_port(bed, stoker):
    served, _ = await bed.fleet(admin_token="secret")

    async def push(*flags):
        return await asyncio.to_thread(stoker, "push", "a", "a", *flags, files={"a": JSON})

    assert "admin token" in (await push("--url", served.admin.url))[2]
    assert "admin port" in (await push("--url", served.url))[2]
    assert (await push("--url", served.admin.url, "--admin-token", "secret"))[0] == 0
    assert (await served.get("/v1/schemas/a/1")).json["original"] == json.loads(JSON)
