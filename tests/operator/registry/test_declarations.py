"""Reading what resources declare."""

from stoker.registry.service import Registry
from stoker.schemas.modes import Kind
from stoker_operator.registry.declarations import DeclarationReader


async def test_a_refused_prefix_is_not_quoted_and_aliases_count_towards_its_size(tmp_path):
    registry = Registry.open(None, str(tmp_path), max_bytes=1000)
    screen = DeclarationReader(registry)._screen
    assert "secret" not in await screen(Kind.PREFIX, "{messages: [{role: user}], secret: 1}")
    assert "secret" not in await screen(Kind.PREFIX, "messages: [{role: user}]\nsecret: 1")
    multiplied = f"messages: [&a {{role: user, content: {'x' * 200}}}{', *a' * 9}]"
    assert await screen(Kind.PREFIX, multiplied) == "the limit is 1000 bytes"
    await registry.close()
