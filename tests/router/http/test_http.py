"""The two thin HTTP layers, fed bytes cut at any place."""

import asyncio
from collections import deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.engine.upstream import Connection, StaleConnectionError
from stoker_router.http.errors import Response
from stoker_router.http.server import Server

cuts = st.lists(st.integers(0, 400), max_size=12)
pieces = st.lists(st.binary(min_size=1, max_size=40), max_size=6)


def cut_up(data, places):
    ends = [0, *sorted({place for place in places if 0 < place < len(data)}), len(data)]
    return [data[start:end] for start, end in zip(ends, ends[1:], strict=False)]  # noqa: RUF007


def framed(parts, chunked):
    if not chunked:
        return b"Content-Length: %d\r\n\r\n%b" % (sum(map(len, parts)), b"".join(parts))
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in parts)
    return b"Transfer-Encoding: chunked\r\n\r\n" + chunks + b"0\r\nTrailer: dropped\r\n\r\n"


class Wire:
    def __init__(self):
        self.sent, self.closed = b"", False

    def write(self, data):
        self.sent += data

    def writelines(self, pieces):
        self.write(b"".join(pieces))

    def close(self):
        self.closed = True

    abort = write_eof = close

    def is_closing(self):
        return self.closed

    def get_write_buffer_size(self):
        return 0

    def resume_reading(self):
        pass


class Listener:
    def __init__(self):
        self.head, self.body, self.ends = None, b"", []

    def on_head(self, status, headers):
        assert self.head is None
        self.head = status, dict(headers)

    def on_data(self, data):
        assert self.head and not self.ends
        self.body += data

    def on_end(self, error):
        self.ends.append(error)


def ask(connection, answer, places=()):
    listener = Listener()
    connection.send(b"head", b"body", listener)
    for piece in cut_up(answer, places):
        connection.data_received(piece)
    return listener


def upstream():
    idle = deque()
    connection = Connection(idle)
    connection.connection_made(Wire())
    return connection, idle


@given(st.lists(st.tuples(pieces, st.booleans(), st.booleans(), cuts), min_size=1, max_size=3))
def test_answers_on_one_connection_arrive_whole_however_they_are_cut(answers):
    connection, idle = upstream()
    for parts, chunked, continues, places in answers:
        head = (
            b"HTTP/1.1 100 Continue\r\n\r\n" * continues + b"HTTP/1.1 201 Made\r\nX-Mark: a b\r\n"
        )
        listener = ask(connection, head + framed(parts, chunked), places)
        assert (listener.head[0], listener.head[1][b"x-mark"]) == (201, b"a b")
        assert (listener.body, listener.ends) == (b"".join(parts), [None])
        assert idle.pop() is connection


@given(pieces, st.booleans(), st.data())
def test_an_answer_cut_short_is_an_error_and_its_connection_is_not_reused(parts, chunked, data):
    connection, idle = upstream()
    answer = b"HTTP/1.1 200 OK\r\n" + framed(parts, chunked)
    listener = ask(connection, answer[: data.draw(st.integers(0, len(answer) - 1))])
    connection.connection_lost(None)
    assert len(listener.ends) == 1 and listener.ends[0] is not None
    assert not idle


@given(st.binary(max_size=200), cuts)
def test_any_bytes_from_an_engine_end_the_request_exactly_once(noise, places):
    connection, _ = upstream()
    listener = ask(connection, b"HTTP/1.1 200 OK\r\n" * (len(noise) % 2) + noise, places)
    connection.connection_lost(None)
    assert len(listener.ends) == 1


def test_a_second_answer_to_one_request_never_reaches_the_next():
    connection, idle = upstream()
    answer = b"HTTP/1.1 200 OK\r\n" + framed([b"mine"], False)
    assert ask(connection, answer + answer).body == b"mine"
    assert connection.transport.closed and not idle


def test_an_answer_with_no_framing_ends_at_the_close():
    connection, _ = upstream()
    listener = ask(connection, b"HTTP/1.0 200 OK\r\n\r\nall of it")
    connection.connection_lost(None)
    assert (listener.body, listener.ends) == (b"all of it", [None])


def test_a_kept_alive_connection_that_closes_unanswered_is_stale():
    connection, _ = upstream()
    ask(connection, b"HTTP/1.1 200 OK\r\n" + framed([], False))
    listener = ask(connection, b"")
    connection.connection_lost(None)
    assert isinstance(listener.ends[0], StaleConnectionError)


class Echo:
    def route(self, request):
        return self.stream if request.path == b"/stream" else self.echo

    def refusal(self, path, error):
        return error.response(path)

    async def echo(self, request):
        if request.path == b"/bug":
            raise ValueError(request.body)
        return Response(200, b"", request.query + request.headers.get(b"x-a", b"") + request.body)

    async def stream(self, request):
        request.client.start_stream(b"", b"one")
        request.client.stream(b"two")


def serve(*requests, limit=1000):
    """Each request is a list of pieces, sent once the one before has been answered."""

    async def run():
        client = Server(Echo(), limit, 2**20).new_client()
        client.connection_made(wire := Wire())
        for request in requests:
            for piece in request:
                client.data_received(piece)
            if client.task:
                await client.task
        return wire

    return asyncio.run(run())


H2C = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n"


@given(st.lists(st.tuples(pieces, st.booleans(), st.booleans(), cuts), min_size=1, max_size=3))
def test_requests_on_one_connection_arrive_whole_however_they_are_cut(requests):
    head = b"POST /p?q HTTP/1.1\r\nX-A: 1\r\nx-a: 2\r\n"
    wire = serve(
        *(cut_up(head + H2C * up + framed(p, chunked), at) for p, chunked, up, at in requests)
    )
    bodies = [b"?q1, 2" + b"".join(parts) for parts, *_ in requests]
    assert wire.sent == b"".join(
        b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(b), b) for b in bodies
    )
    assert not wire.closed


@given(st.binary(min_size=1, max_size=200), cuts)
def test_any_bytes_from_a_client_get_at_most_one_answer_and_never_a_500(noise, places):
    wire = serve(cut_up(b"POST / HTTP/1.1\r\n" * (len(noise) % 2) + noise, places))
    assert wire.sent.count(b"HTTP/1.1 ") <= 1 and not wire.sent.startswith(b"HTTP/1.1 5")


@pytest.mark.parametrize(
    ("parts", "status"),
    [
        ([b"POST / HTTP/1.1\r\ncontent-length: 1001\r\nexpect: 100-continue\r\n\r\n"], 413),
        ([b"POST / HTTP/1.1\r\n" + framed([b"x" * 600] * 2, True)], 413),
        ([b"POST / HTTP/1.1\r\nx: ", b"y" * 70_000], 431),
        ([b"POST / HTTP/1.1\r\n" + b"x: y\r\n" * 30_000 + b"\r\n"], 431),
        ([b"POST / HTTP/1.1\r\ncontent-length: 1\r\ntransfer-encoding: chunked\r\n\r\n"], 400),
        ([b"POST / HTTP/1.1\r\ncontent-length: 1\r\ncontent-length: 2\r\n\r\n"], 400),
        ([b"POST / HTTP/1.1\r\nx: a\nb\r\n\r\n"], 400),
    ],
)
def test_a_request_past_a_limit_or_with_unclear_framing_is_refused_early(parts, status):
    wire = serve(parts)
    assert wire.sent.startswith(b"HTTP/1.1 %d " % status) and wire.closed


def test_a_client_that_expects_to_continue_is_told_to():
    wire = serve([b"POST / HTTP/1.1\r\ncontent-length: 2\r\nexpect: 100-continue\r\n\r\n"], [b"hi"])
    assert wire.sent.startswith(
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200"
    ) and wire.sent.endswith(b"hi")


def test_an_http_1_0_proxy_gets_a_stream_without_chunks():
    wire = serve([b"GET /stream HTTP/1.0\r\nconnection: keep-alive\r\n\r\n"])
    assert (wire.sent, wire.closed) == (b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\nonetwo", True)


def test_of_pipelined_requests_the_first_is_answered_and_the_connection_closed():
    wire = serve([b"GET /?1 HTTP/1.1\r\n\r\nGET /?2 HTTP/1.1\r\n\r\n"])
    assert wire.sent.endswith(b"connection: close\r\n\r\n?1") and wire.closed


def test_a_bug_gives_a_500_and_logs_nothing_of_the_request(caplog):
    wire = serve([b"POST /bug HTTP/1.1\r\n" + framed([b"a private prompt"], False)])
    assert wire.sent.startswith(b"HTTP/1.1 500")
    assert "ValueError" in caplog.text and "a private prompt" not in caplog.text


def test_a_client_that_stops_sending_is_dropped():
    front = Server(Echo(), 1000, 2**20)
    client = front.new_client()
    client.connection_made(wire := Wire())
    client.data_received(b"POST / HTTP/1.1\r\ncontent-length: 9\r\n\r\nhalf")
    front.drop_silent(client.deadline - 1)
    assert not wire.closed
    front.drop_silent(client.deadline + 1)
    assert wire.closed
