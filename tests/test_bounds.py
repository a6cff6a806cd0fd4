"""Each limit that the manual states: input at the limit, and ten times over it.

The router and the commands run as child processes, under caps on memory and CPU time. To cover
another limit, add a row to `LIMITS`. `pytest -m "" -rP tests/test_bounds.py` prints what each took.
"""

import json
import resource
import select
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from http.client import HTTPResponse
from itertools import chain, count, repeat
from pathlib import Path

import psutil
import pytest

from stoker.schemas.text import digest_of
from stoker_bench.fleet import simulated_fleet
from stoker_bench.processes import STOKER, Process
from stoker_sim.ports import free_ports
from stoker_sim.server import ReplicaConfig
from tests.support import CHAT, INSTANT, MODEL, chat

pytestmark = [
    pytest.mark.process,
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
]

ROOT = Path(__file__).parents[1]
KIB, MIB = 2**10, 2**20
#: A process is killed past these. A row's own bound on memory is tighter.
CAP_BYTES, CAP_CPU_SECONDS = 2 * 2**30, 60
#: Runs a command as its child, so that the peak is not that of the process that forked it.
CAPPED = f"""
import resource, subprocess, sys
resource.setrlimit(resource.RLIMIT_DATA, ({CAP_BYTES}, {CAP_BYTES}))
resource.setrlimit(resource.RLIMIT_CPU, ({CAP_CPU_SECONDS}, {CAP_CPU_SECONDS}))
status = subprocess.run(sys.argv[1:]).returncode
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(f"\\n{{status}} {{used.ru_maxrss / 1024}} {{used.ru_utime + used.ru_stime}}")
"""


@dataclass
class Outcome:
    status: int
    text: str
    #: For the router and its children, the rise of their peaks. For a command, its peak.
    mib: float
    cpu_seconds: float


class Product:
    """One router, which every row shares, and the commands."""

    def __init__(self, router, port, admin, folder):
        self.port, self.admin, self.folder = port, admin, folder
        self._router = psutil.Process(router.child.pid)
        self._names = count()

    def post(self, port, target, pieces, length=None, head=""):
        """Like a client, it stops sending once it is answered. With no length, it is chunked."""
        self._cap()
        processes = self._router, *self._router.children()
        before = self._used(processes, reset_peak=True)
        framing = "transfer-encoding: chunked" if length is None else f"content-length: {length}"
        if length is None:
            pieces = (b"%x\r\n%b\r\n" % (len(each), each) for each in chain(pieces, [b""]))
        start = f"POST {target} HTTP/1.1\r\nhost: localhost\r\n{framing}\r\n{head}\r\n".encode()
        with socket.create_connection(("127.0.0.1", port), timeout=100) as connection:
            with suppress(ConnectionError):
                for piece in chain([start], pieces):
                    if select.select([connection], [], [], 0)[0]:
                        break
                    connection.sendall(piece)
            with HTTPResponse(connection) as response:
                response.begin()
                text = response.read(2000).decode()
        rise = (
            after - earlier for after, earlier in zip(self._used(processes), before, strict=True)
        )
        return Outcome(response.status, text, *rise)

    def chat(self, body, head=""):
        return self.post(self.port, CHAT, [body], len(body), head)

    def push(self, text, kind="json", name=None):
        target = f"/v1/schemas/{name or f'n{next(self._names)}'}?kind={kind}"
        return self.post(self.admin, target, [text.encode()], len(text))

    def run(self, command, name, pieces):
        """`{}` in the command stands for a file with this name and these pieces."""
        with (path := self.folder / name).open("w") as file:
            file.writelines(pieces)
        words = [sys.executable, "-c", CAPPED, *STOKER, *command.format(path).split()]
        output = subprocess.check_output(words, stderr=subprocess.STDOUT, text=True)
        path.unlink()
        text, _, figures = output.rstrip().rpartition("\n")
        status, mib, seconds = figures.split()
        return Outcome(int(status), text[-2000:], float(mib), float(seconds))

    def _cap(self):
        seconds = int(sum(self._router.cpu_times()[:2])) + CAP_CPU_SECONDS
        self._router.rlimit(resource.RLIMIT_CPU, (seconds, resource.RLIM_INFINITY))
        self._router.rlimit(resource.RLIMIT_DATA, (CAP_BYTES, resource.RLIM_INFINITY))

    def _used(self, processes, reset_peak=False):
        mib = seconds = 0
        for process in processes:
            if reset_peak:
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")
            peak = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2]
            mib += int(peak.split()[0]) / 1024
            seconds += sum(process.cpu_times()[:2])
        return mib, seconds


@pytest.fixture(scope="module")
def product(tokenizer_dir, tmp_path_factory):
    (port, admin), folder = free_ports(2), tmp_path_factory.mktemp("bounds")
    config = ReplicaConfig(MODEL, str(tokenizer_dir), hardware=INSTANT)
    with ExitStack() as stack:
        flags = ["--port", port, "--prometheus-port", admin, "--schemas-dir", folder / "registry"]
        flags += ["--worker-urls", *stack.enter_context(simulated_fleet([config]))]
        router = stack.enter_context(Process("the router", [*STOKER, "router", *flags]))
        router.wait_for(f"http://127.0.0.1:{admin}/readyz")
        product = Product(router, port, admin, folder)
        assert (product.chat(with_field("1")).status, product.push("{}").status) == (200, 201)
        yield product


def with_field(value):
    """A chat request with a field that the engine ignores."""
    return f'{json.dumps(chat())[:-1]}, "extra": {value}}}'.encode()


def padded(size, start=None):
    """A JSON object of that size, in pieces. Its last field is one long string."""
    start = start.encode() if start else with_field('"')[:-1]
    mebibytes, rest = divmod(size - len(start) - 2, MIB)
    return chain([start], repeat(b"x" * MIB, mebibytes), [b"x" * rest + b'"}'])


def filled(size, start, line, end=""):
    """Text of that size, of as many numbered lines as fit."""
    lines = (size - len(start) - len(end)) // len(line.format(0))
    return (start + "".join(map(line.format, range(lines))) + end).ljust(size)


def wide_schema(size):
    return filled(size, '{"properties": {', '"p{:06}": {{"type": "string"}}, ', '"z": {}}}')


def deep_schema(levels):
    return '{"items": ' * (levels - 1) + '{"type": "null"}' + "}" * (levels - 1)


def expanding_schema(nodes):
    def holding(times, part):
        return {"prefixItems": [part] * times}

    definitions = {"a": holding(998, {"type": "null"})}
    return json.dumps(holding((nodes - 1) // 1000, {"$ref": "#/$defs/a"}) | {"$defs": definitions})


def push_version(product, number):
    """The versions before it are imported."""
    texts = (json.dumps({"title": str(each)}) for each in range(1, number))
    versions = [
        {"version": at, "kind": "json", "digest": digest_of(text), "text": text}
        for at, text in enumerate(texts, 1)
    ]
    record = {"format": 1, "revision": 1, "versions": versions}
    export = json.dumps({"format": 1, "records": {f"schemas/v{number}": record}}).encode()
    imported = product.post(product.admin, "/v1/import", [export], len(export))
    return product.push("{}", name=f"v{number}") if imported.status == 200 else imported


@dataclass
class Limit:
    name: str
    #: The page of the manual, and its words for the limit.
    stated: tuple[str, str]
    value: int
    #: Takes the product and a size.
    attempt: Callable[[Product, int], Outcome]
    #: The status and some words of the answer, at the limit and past it.
    within: tuple[int, str]
    beyond: tuple[int, str]
    #: The most memory that either may take.
    mib: int
    is_long: bool = False


SERVED, STORED, DONE = (200, ""), (201, ""), (0, "")
EMPTY_EXPORT = '{"format": 1, "records": {}, "padding": "'
DOCTOR = "doctor --keys-file {}"
TENANT = "  t{0:06}: {{keys: [k{0:06}]}}\n"
# fmt: off
LIMITS = [
    Limit("body", ("routing", "| Body | 64 MiB"), 64 * MIB,
          lambda p, n: p.post(p.port, CHAT, padded(n), n),
          SERVED, (413, "larger"), 320),
    Limit("chunked body", ("routing", "| Body | 64 MiB"), 64 * MIB,
          lambda p, n: p.post(p.port, CHAT, padded(n)),
          SERVED, (413, "larger"), 320, is_long=True),
    Limit("JSON nesting", ("routing", "| JSON nesting | 128 | 400"), 128,
          lambda p, n: p.chat(with_field("[" * (n - 1) + "]" * (n - 1))),
          SERVED, (400, "deeper than 128"), 16),
    # These two headers end at the router. The simulator takes none over 8 KiB.
    Limit("one header", ("routing", "| Headers | 64 KiB | 431"), 64 * KIB,
          lambda p, n: p.chat(with_field("1"), f"keep-alive: {'x' * (n - 100)}\r\n"),
          SERVED, (431, ""), 16),
    Limit("many headers", ("routing", "| Headers | 64 KiB | 431"), 64 * KIB,
          lambda p, n: p.chat(with_field("1"), "te: ab\r\n" * ((n - 100) // 8)),
          SERVED, (431, ""), 16),
    Limit("schema size", ("schemas", "| Size | 1 MiB"), MIB,
          lambda p, n: p.push(json.dumps({"description": "x" * (n - 19)})),
          STORED, (413, ""), 32),
    Limit("chunked schema", ("schemas", "| Size | 1 MiB"), MIB,
          lambda p, n: p.post(p.admin, "/v1/schemas/chunked", padded(n - 9, '{"description": "')),
          STORED, (413, ""), 32),
    Limit("schema size in properties", ("schemas", "| Size | 1 MiB"), MIB,
          lambda p, n: p.push(wide_schema(n)),
          STORED, (413, ""), 128, is_long=True),
    Limit("schema depth", ("schemas", "| Depth | 64 | 422"), 64,
          lambda p, n: p.push(deep_schema(n)),
          STORED, (422, "deeper than 64"), 16),
    Limit("expanded references", ("schemas", "expanded | 1,000,000 | 422"), 10**6,
          lambda p, n: p.push(expanding_schema(n)),
          STORED, (422, "1,000,000"), 32),
    Limit("versions", ("schemas", "| Versions of a name | 1,000 | 422"), 1000,
          push_version,
          STORED, (422, "1000 versions"), 48),
    Limit("regex repeats", ("schemas", "| Repeats in a regex | 10,000 | 422"), 10_000,
          lambda p, n: p.push(f"(a{{100}}){{{n // 100}}}", "regex"),
          STORED, (422, "10,000"), 32),
    Limit("pattern bound", ("schemas", "`pattern` | 128 | a warning"), 128,
          lambda p, n: p.push(json.dumps({"type": "string", "pattern": f"^a{{1,{n}}}$"})),
          (201, '"warnings":[]'), (201, "128"), 16),
    Limit("schema name", ("reference", "up to 64 letters"), 64,
          lambda p, n: p.push("{}", name="n" * n),
          STORED, (422, "up to 64"), 16),
    Limit("keys file", ("tenants", "It may have 1 MiB"), MIB,
          lambda p, n: p.run(DOCTOR, "keys", [filled(n, "tenants:\n", TENANT)]),
          DONE, (1, "longer than"), 200, is_long=True),
    Limit("list of keys", ("tenants", "It may have 1 MiB"), MIB,
          lambda p, n: p.run(DOCTOR, "keys", [filled(n, "", "k{:07}\n")]),
          DONE, (1, "longer than"), 128),
    Limit("line of a log", ("reference", "up to 128 MiB a line"), 128 * MIB,
          lambda p, n: p.run("explain {}", "log.jsonl", map(bytes.decode, padded(n))),
          DONE, (2, "line 1 is longer than"), 640, is_long=True),
    Limit("import", ("schemas", "| An import | 256 MiB | 413"), 256 * MIB,
          lambda p, n: p.post(p.admin, "/v1/import", padded(n, EMPTY_EXPORT), n),
          SERVED, (413, ""), 1200, is_long=True),
]
# fmt: on


@pytest.mark.parametrize(
    "limit", [pytest.param(x, id=x.name, marks=[pytest.mark.long] * x.is_long) for x in LIMITS]
)
def test_a_limit_holds_as_the_manual_states_it(product, limit):
    page, words = limit.stated
    assert words in (ROOT / f"docs/{page}.md").read_text()
    for times, (status, said) in ((1, limit.within), (10, limit.beyond)):
        outcome = limit.attempt(product, times * limit.value)
        print(f"{limit.name} x{times}: {outcome.mib:.0f} MiB, {outcome.cpu_seconds:.2f} s of CPU")
        assert outcome.status == status and said in outcome.text, outcome
        assert outcome.mib <= limit.mib
