import base64
import json
import random
import uuid
from hashlib import sha256

import pytest

from stoker.errors import StokerError
from stoker_router.tenancy.keys_file import parse, read

KEYS = """\
# Who may call.
format: 1
tenants:
  search:
    keys: [search-key, 0123]
    weight: 2
  bank:
    keys: bank-key
"""
NOT_KEYS = """${KEY_A} ${KEY:-x} $KEY_A $(KEY) sk-${SUFFIX} {{key}} {{.Values.key}} {key} %KEY%
    <your-key> __KEY__ @KEY@ $env:KEY changeme CHANGE_ME your-api-key-here YOUR_API_KEY TODO xxxx
    sk-xxxxxxxx sk-... sk-ab****cd ***** None undefined N/A op://vault/item/key os.environ/KEY
    vault:secret/data/a#key ENC[AES256_GCM,data:abc] //sk-old ;sk-old API_KEY=sk-1 key=sk-1
    sk-1,sk-2 sk-1, sk-1;search name,key""".split()  # noqa: SIM905


def digests(*keys):
    return {sha256(key.encode()).digest() for key in keys}


def tenant(fields):
    ((_, entry),) = parse(f"tenants:\n  a:\n    keys: [k]\n    {fields}").values()
    return entry


@pytest.mark.parametrize("content", [KEYS, "one-key\n# a comment\nother-key  # rotated\n"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_keys_file_reads_the_same_however_it_was_saved(tmp_path, content, encoding):
    saved = "\r\n" + content.replace("\n", " \r\n\r\n").replace("weight", "Weight")
    (path := tmp_path / "keys").write_bytes(saved.encode(encoding))
    assert parse(read(path)) == parse(content) != {}


def test_lists_that_were_joined_keep_all_their_keys(tmp_path):
    (path := tmp_path / "keys").write_bytes(b"\xef\xbb\xbfsk-1\r\n\xef\xbb\xbfsk-2\r\n")
    assert parse(read(path)).keys() == digests("sk-1", "sk-2")


def test_a_keys_file_may_be_json():
    document = {"tenants": {"a": {"keys": ["k"], "models": None}}}
    for layout in ({"indent": "\t"}, {"separators": (",", ":")}):
        assert parse(json.dumps(document, **layout)) == parse("---\ntenants: {a: {keys: [k]}}\n---")


@pytest.mark.parametrize(
    "content",
    [
        *(f"{head}\nsk-1\nsk-2" for head in ("api_key", '"API Key"', "keys", "OPENAI_API_KEY")),
        "---\nsk-1\n---\nsk-2\n...",
        "```text\nsk-1\nsk-2\n```",
        "\"sk-1\"\n'sk-2'  # quoted",
        "sk-1  # owner: search\nsk-2\t# [old]",
        "// Who may call\nsk-1\n; and\n#sk-3\nsk-2",
    ],
)
def test_what_stands_around_the_keys_of_a_list_is_no_key(content):
    assert parse(content).keys() == digests("sk-1", "sk-2")


def test_a_placeholder_is_refused_with_its_line_in_either_form():
    for word in [*NOT_KEYS, f"sha256:{sha256().hexdigest()}"]:
        for content in (f"sk-1\n\n{word}", f"tenants:\n  a:\n    keys: [{json.dumps(word)}]"):
            with pytest.raises(StokerError, match=r"^line 3: "):
                parse(content)


def test_generated_keys_are_never_taken_for_placeholders():
    chance = random.Random(1)
    for _ in range(300):
        data = chance.randbytes(32)
        forms = data.hex(), base64.b64encode(data).decode(), str(uuid.UUID(bytes=data[:16]))
        keys = *forms, "sk-" + base64.urlsafe_b64encode(data).decode().rstrip("=")
        assert parse("\n".join(keys)).keys() == digests(*keys)


@pytest.mark.parametrize(
    "content",
    [
        'tenants:\n  a:\n    keys: ["sk-1"]',
        '---\nformat: 1\ntenants:\n  a: {keys: ["sk-1"]}',
        '{"tenants":{"a":{"keys":["sk-1"]}}}',
    ],
)
def test_no_part_of_a_file_that_was_cut_short_becomes_a_key(content):
    for end in range(len(content)):
        with pytest.raises(StokerError):
            parse(content[:end])


@pytest.mark.parametrize("models", ['"*"', '["*"]', "all", "null"])
def test_all_models_can_be_allowed_in_so_many_words(models):
    assert tenant(f"models: {models}").models is None


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "holds no key"),
        ("api_key", "line 1: this is a header"),
        ("SECRET-1\napi_key\nSECRET-2", "line 2: this is a header"),
        ("SECRET and more", "line 1: a key must be"),
        ('// Ours\n{\n"tenants": {}}', "line 2: .*does not begin as YAML or JSON"),
        ("- SECRET", "line 1: expected `tenants:`"),
        ("SECRET: search", "line 1: expected `tenants:`"),
        ("tenant:\n  a: {keys: [SECRET]}", "line 1: .* the unknown field 'tenant'"),
        ("tenants:\n  a: {keys: [SECRET}", "not valid YAML at line 2"),
        ("tenants:\n  a: {keys: [SECRET], wieght: 1}", "line 2: .*'wieght'; known: keys, weight"),
        ("tenants:\n  a: {keys: k, SECRET}", "line 2: tenant a has an unknown field"),
        ("tenants:\n  a:\n    keys: [SECRET]\n    weight: 0", "line 4: tenant a: weight"),
        ("tenants:\n  a: {weight: 1}", "line 2: tenant a: keys"),
        ("tenants:\n  a: {keys: [SECRET]}\n  b: {keys: [SECRET]}", "line 3: .*a and b have the"),
        ("tenants:\n  a: {keys: [SECRET]}\n  a: {keys: [b]}", "line 3: .*one name twice"),
        ("tenants:\n  a: {keys: [sha256:SECRET]}", "64 hex digits"),
        ("tenants:\n  a:\n    keys: !env SECRET", "line 3: tags are not supported"),
        ("tenants:\n  a:\n    keys: *SECRET", "line 3: aliases are not supported"),
        ("tenants:\n  a:\n    keys: [SECRET]\n    models:", "line 4: tenant a: models"),
        ("tenants:\n  a:\n    keys: [SECRET]\n    models: Qwen/*", "line 4: .*whole names"),
        ("tenants:\n  a:\n    keys: [SECRET]\n    models: a, b", "line 4: .*whole names"),
        ("tenants:\n  SECRET: search", "line 2: a tenant must be a mapping"),
        ("tenants: {}\n---\ntenants: {}", "line 3: a second YAML document"),
        ("format: 2\ntenants: {}", "only `format: 1`"),
        ("[" * 500 + "]" * 500, "nests too deeply"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_keys_file_is_refused_with_its_cause_and_without_its_keys(content, cause):
    with pytest.raises(StokerError, match=cause) as refusal:
        parse(content)
    assert "SECRET" not in str(refusal.value).upper()


def test_spaces_around_a_models_name_are_no_part_of_it():
    assert tenant('models: [" smol "]').models == ["smol"]
