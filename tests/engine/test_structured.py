import asyncio
import re

import jsonschema
import openai
import pytest

from tests.core.schemas.models import FILTER, Invoice
from tests.support import MODEL, chat

pytestmark = pytest.mark.engine
TYPED = "/v1/structured"
GREEDY = {"temperature": 0, "max_tokens": 200}
ORDER = "Acme ordered 3 pens, paid in EUR. Write the invoice as JSON."


# SGLang's `metadata` is not the map of strings that the SDK declares.
@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
async def test_a_nested_model_is_valid_by_the_typed_route_by_name_and_inline(bed, engines):
    served = await bed.router(engines)
    await served.admin.post(Invoice.model_json_schema(), "/v1/schemas/invoice")
    options = GREEDY | {"model": MODEL, "messages": chat(ORDER)["messages"]}
    named = {"type": "json_schema", "json_schema": {"name": "invoice@1"}}
    async with await asyncio.to_thread(
        openai.AsyncOpenAI, base_url=f"{served.url}/v1", api_key="-"
    ) as client:
        typed, by_name, inline = await asyncio.gather(
            served.post(options | {"schema": "invoice", "stream": True}, TYPED),
            client.chat.completions.create(response_format=named, **options),
            client.chat.completions.parse(response_format=Invoice, **options),
        )
    assert Invoice.model_validate(typed.events[-1]["data"]).lines
    assert Invoice.model_validate_json(by_name.choices[0].message.content).lines
    assert inline.choices[0].message.parsed.lines


async def test_a_recursive_tool_a_regex_and_a_grammar_give_valid_output(bed, engines):
    served = await bed.router(engines)
    await served.admin.post(rb"\d{4}-\d{2}", "/v1/schemas/month?kind=regex")
    grammar = b'root ::= word " and " word  # two\nword ::= "red" | "blue"'
    await served.admin.post(grammar, "/v1/schemas/colours?kind=ebnf")
    tools = [{"type": "function", "function": {"name": "search", "parameters": FILTER}}]
    call, month, colours = [
        (
            await served.post(
                GREEDY | {"prompt": "Find hotels that are not in Rome."} | asked, TYPED
            )
        ).json
        for asked in ({"tools": tools}, {"schema": "month"}, {"schema": "colours"})
    ]
    assert jsonschema.Draft202012Validator(FILTER).is_valid(call["data"]["arguments"])
    assert re.fullmatch(r"\d{4}-\d{2}", month["data"])
    assert re.fullmatch("(red|blue) and (red|blue)", colours["data"])


async def test_a_keyword_that_the_engine_refuses_works_once_relaxed(bed, engines):
    served = await bed.router(engines[:1])
    # One value, and no place for white space, which this small model would write for ever.
    schema = {"type": "integer", "const": 3, "multipleOf": 2}
    inline = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    assert (await served.post(chat(response_format=inline))).status == 400
    assert served.metric("grammar_failures_total") == 1
    reply = await served.post(GREEDY | {"prompt": "List", "response_schema": schema}, TYPED)
    assert reply.json["error"]["code"] == "output_invalid"
