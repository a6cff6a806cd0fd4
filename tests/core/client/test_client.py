import asyncio
import datetime
import functools
import json
import pickle
import subprocess
import sys
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field, model_validator

from stoker.client import AnswerError, AsyncClient, Client, RequestError
from stoker.errors import StokerError
from stoker_sim.ports import free_ports
from tests.core.schemas.models import Offer
from tests.support import inference

pytestmark = pytest.mark.slow
GOOD = '{"id": 7, "vendor": "Acme", "due": "2026-01-31"}'
NEGATIVE, EMPTY = GOOD.replace("7", "-7"), GOOD.replace("Acme", "N/A")


class Invoice(BaseModel):
    model_config = ConfigDict(strict=True)

    id: int = Field(gt=0)
    vendor: str
    due: datetime.date

    @model_validator(mode="after")
    def says_something(self):
        if self.vendor == "N/A":
            raise ValueError("name the vendor")
        return self


class InThreads:
    """The blocking client, behind the other's interface."""

    def __init__(self, *arguments, **options):
        self._client = Client(*arguments, **options)

    def __getattr__(self, name):
        return lambda *a, **k: asyncio.to_thread(getattr(self._client, name), *a, **k)


@pytest.fixture(params=[InThreads, AsyncClient], ids=["sync", "async"])
async def connect(request, bed):
    async def connect(*arguments, **options):
        client = await asyncio.to_thread(request.param, *arguments, **options)
        bed.push_async_callback(client.close)
        return client

    return connect


@pytest.fixture
async def typed(bed, connect):
    served, replica = await bed.fleet(client_key=("key",), admin_token="token")
    admin = {"admin_url": served.admin.url, "admin_token": "token"}
    return await connect(f"{served.url}/v1/", "key", **admin), replica


def sent(replica):
    return json.loads(inference(replica)[-1].body)


async def test_a_senseless_answer_is_fed_back_a_bounded_number_of_times(typed):
    client, replica = typed
    replica.scripted.extend([NEGATIVE, EMPTY, GOOD, EMPTY, EMPTY, GOOD])
    invoice = await client.generate(Invoice, prompt="Acme", retries=2, temperature=0)
    assert invoice == Invoice(id=7, vendor="Acme", due=datetime.date(2026, 1, 31))
    turns = [message["content"] for message in sent(replica)["messages"]]
    assert (turns[0], turns[1], turns[3]) == ("Acme", NEGATIVE, EMPTY)
    assert "/id" in turns[2] and "name the vendor" in turns[4]
    with pytest.raises(AnswerError, match="name the vendor") as rejection:
        await client.generate(Invoice, "Acme", retries=1)
    assert (rejection.value.code, rejection.value.output) == ("output_rejected", EMPTY)
    with pytest.raises(AnswerError, match="max_tokens"):
        await client.generate(Invoice, "Acme", retries=5, max_tokens=2)
    assert len(inference(replica)) == 6


async def test_schemas_and_prefixes_are_registered_from_code(typed):
    client, replica = typed
    first, again = [await client.register_schema("invoice", Invoice) for _ in range(2)]
    assert (first, first.reference) == (again, "invoice@1")
    with pytest.raises(RequestError) as refusal:
        await client.register_schema("invoice", {"type": "string"})
    assert refusal.value.status == 409
    assert (await client.register_schema("invoice", str, force=True)).version == 2
    system = [{"role": "system", "content": "You are a clerk."}]
    assert (await client.register_prefix("clerk", system)).version == 1
    replica.scripted.append(GOOD)
    assert (await client.generate(Invoice, "Acme", messages=system, schema="invoice@1")).id == 7
    assert [message["role"] for message in sent(replica)["messages"]] == ["system", "user"]


async def test_a_function_becomes_a_tool_whose_arguments_are_validated_before_it_runs(typed):
    client, replica = typed
    booked = []

    def book(day: datetime.date, *, seats: Annotated[int, Field(ge=1)] = 2) -> str:
        """Book a table."""
        booked.append((day, seats))
        return "done"

    async def cancel(schema: Literal["all"], invoice: Invoice) -> None: ...

    replica.scripted.append(
        f'{{"name": "cancel", "arguments": {{"schema": "all", "invoice": {EMPTY}}}}}'
    )
    replica.scripted.append('{"name": "book", "arguments": {"day": "2026-02-01"}}')
    call = await client.choose_tool([book, cancel], "A table, please", retries=1)
    assert (call.function, booked) == (book, [])
    assert "Book a table." in sent(replica)["messages"][0]["content"]
    assert call.messages(call.run())[1]["content"] == 'book returned: "done"'
    assert booked == [(datetime.date(2026, 2, 1), 2)]
    with pytest.raises(StokerError, match="needs a type"):
        await client.choose_tool([lambda anything: None], "Hello")
    with pytest.raises(StokerError, match="has a name"):
        await client.choose_tool([functools.partial(book)], "Hello")

    def odd(thing: InThreads): ...

    with pytest.raises(StokerError, match="odd cannot be a tool"):
        await client.choose_tool([odd], "Hello")


async def test_a_default_that_json_cannot_write_is_still_applied(typed):
    client, replica = typed

    def bid(limit: float = float("-inf")): ...

    replica.scripted.extend(["{}", '{"name": "bid", "arguments": {}}'])
    assert (await client.generate(Offer, "Offer")).limit == float("inf")
    assert (await client.choose_tool([bid], "Bid")).arguments == {"limit": float("-inf")}
    assert (await client.register_schema("offer", Offer)).version == 1


class Payment(BaseModel):
    model_config = ConfigDict(strict=True)

    amount: Decimal = Field(alias="sum")
    rate: float | Decimal
    parts: dict[str, tuple[float, Decimal | None]]
    earlier: list["Payment"] = []


async def test_a_decimal_has_the_digits_that_the_model_wrote(typed):
    client, replica = typed
    digits = "12345678901234567890.123456789"
    inner = '{"sum": 1.10, "rate": 0.5, "parts": {"a": [0.1, 0.100]}}'
    replica.scripted.append(
        f'{{"sum": {digits}, "rate": 1.5, "parts": {{}}, "earlier": [{inner}]}}'
    )
    payment = await client.generate(Payment, "Pay")
    (earlier,) = payment.earlier
    assert (str(payment.amount), str(earlier.amount), repr(earlier.rate)) == (digits, "1.10", "0.5")
    assert repr(earlier.parts["a"]) == "(0.1, Decimal('0.100'))"

    def pay(amount: Decimal): ...

    replica.scripted.append(text := f'{{"name": "pay", "arguments": {{"amount": {digits}}}}}')
    call = await client.choose_tool([pay], "Pay")
    assert (call.arguments, call.text) == ({"amount": Decimal(digits)}, text)


async def test_what_cannot_be_sent_or_named_is_refused_with_its_cause(typed):
    client, _ = typed
    for cause, attempt in (
        ("surrogate", lambda: client.generate(int, "\ud83d")),
        ("surrogate", lambda: client.register_schema("a", {"title": "\ud83d"})),
        ("as JSON", lambda: client.generate(int, "One", temperature=float("nan"))),
        ("'billing/invoice' is not a name", lambda: client.register_schema("billing/invoice", int)),
    ):
        with pytest.raises(StokerError, match=cause):
            await attempt()


async def test_refusals_and_silence_are_one_kind_of_error(bed, connect):
    served, _ = await bed.fleet(client_key=("key",))
    for url, status, code in (
        (served.url, 401, "invalid_api_key"),
        (f"{served.admin.url}/nowhere", 404, "unexpected_answer"),
        (f"http://127.0.0.1:{free_ports(1)[0]}", 0, "no_answer"),
    ):
        with pytest.raises(RequestError) as error:
            await (await connect(url)).generate(int, "One")
        copy = pickle.loads(pickle.dumps(error.value))  # as from a worker process
        assert (copy.status, copy.code, str(copy)) == (status, code, str(error.value))


def test_importing_it_loads_none_of_the_server():
    program = "import sys, stoker.client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    server = {"aiohttp", "uvloop", "redis", "kubernetes", "tokenizers", "jinja2", "zmq"}
    assert not [name for name in loaded if name in server or name.startswith("stoker_")]
    assert {name.split(".")[1] for name in loaded if name.startswith("stoker.")} == {
        "client", "errors", "runtime", "schemas"
    }  # fmt: skip
