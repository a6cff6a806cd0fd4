"""An agent loop. Each turn repeats the ones before it, so it goes to the replica that has them."""

from typing import Annotated, Literal

from pydantic import Field

from stoker.client import Client


def stock(item: Literal["pens", "paper", "ink"]) -> int:
    """How many of an item are in the warehouse."""
    return {"pens": 42, "paper": 7, "ink": 0}[item]


def answer(count: Annotated[int, Field(ge=0, le=999)]) -> int:
    """Tell the user the count."""
    return count


messages = [{"role": "user", "content": "How many pens are in stock?"}]
# It must look before it answers, and answer in the end.
turns = [[stock], [stock, answer], [answer]]

with Client() as client:
    for tools in turns:
        call = client.choose_tool(tools, messages=messages, temperature=0, max_tokens=60)
        result = call.run()
        print(f"{call.function.__name__}({call.arguments}) = {result}")
        if call.function is answer:
            break
        messages += call.messages(result)
