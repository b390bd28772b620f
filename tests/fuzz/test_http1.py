"""HTTP/1.1 from clients and from replicas, through the whole exchange."""

import re

import h11
from hypothesis import given
from hypothesis import strategies as st

from tests.fuzz.bench import Bench
from tests.fuzz.strategies import cuts, mutated, split

SYNTAX = [
    *(
        b"\r\n",
        b"\n",
        b"\r",
        b" ",
        b"\t",
        b":",
        b";",
        b",",
        b"\0",
        b"\xff",
        b"0",
        b"-1",
        b"f" * 17,
        b"0\r\n\r\n",
    ),
    *(
        b"HTTP/1.0",
        b"http://elsewhere",
        b"GET / HTTP/1.1\r\nhost: a\r\n\r\n",
        b"HTTP/1.1 100 Continue\r\n\r\n",
    ),
]
ORDINARY_HEADERS = [
    b"content-type: application/json\r\n",
    b"content-type: text/event-stream\r\n",
    b"connection: keep-alive, x-hop\r\nx-hop: 1\r\n",
    b"x-request-id: 1\r\n",
]
REQUEST_HEADERS = [*ORDINARY_HEADERS, b"expect: 100-continue\r\n", b"connection: upgrade\r\nupgrade: h2c\r\n"]
FRAMING_HEADERS = [
    *(b"content-length: %b\r\n" % value for value in (b"0", b"2", b"+2", b"2, 2", b"9" * 30)),
    *(
        b"transfer-encoding: %b\r\n" % value
        for value in (b"chunked", b"gzip, chunked", b"chunked, gzip", b"")
    ),
    *(b"connection: close\r\n", b"connection: content-length, host\r\n", b"host: b\r\n"),
    b"connection: upgrade\r\nupgrade: websocket\r\n",
]
CHAT = b"POST /v1/chat/completions HTTP/1.1\r\nhost: a\r\ncontent-length: 2\r\n\r\n{}"

methods = st.sampled_from([b"GET", b"POST", b"PUT"])
targets = st.sampled_from([b"/v1/chat/completions", b"/v1/tokenize", b"/other?a=%20"])
payloads = st.sampled_from([b"", b'{"prompt": "a"}', b"GET / HTTP/1.1\r\n\r\n"]) | st.binary(max_size=20)


@st.composite
def framed(draw, body, headers):
    """All that follows the first line of a message."""
    lines = b"".join(draw(st.lists(st.sampled_from(headers), max_size=2, unique=True)))
    if draw(st.booleans()):
        return b"%bcontent-length: %d\r\n\r\n%b" % (lines, len(body), body)
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in split(body, draw(cuts)))
    trailer = draw(st.sampled_from([b"", b"x-sum: 1\r\n"]))
    return b"%btransfer-encoding: chunked\r\n\r\n%b0\r\n%b\r\n" % (lines, chunks, trailer)


@st.composite
def pipelines(draw, headers):
    """Requests, and their bytes."""
    requests = draw(st.lists(st.tuples(methods, targets, payloads), min_size=1, max_size=3))
    return requests, b"".join(
        b"%b %b HTTP/1.1\r\nhost: a\r\n%b" % (method, target, draw(framed(body, headers)))
        for method, target, body in requests
    )


@st.composite
def answers(draw, headers):
    """A status, a body and their bytes."""
    status, body = draw(st.sampled_from([200, 404, 500, 503])), draw(payloads)
    return status, body, b"HTTP/1.1 %d So\r\n%b" % (status, draw(framed(body, headers)))


def statuses(received):
    return [int(status) for status in re.findall(rb"HTTP/1\.1 ([2-5]\d\d) [^\r]*\r\n[a-z-]+: ", received)]


def read_strictly(received):
    """The status and body of one answer, and whether it is whole."""
    client = h11.Connection(h11.CLIENT)
    client.send(h11.Request(method="POST", target="/", headers=[("host", "a")]))
    client.receive_data(received)
    status, body = client.next_event().status_code, b""
    while isinstance(event := client.next_event(), h11.Data):
        body += event.data
    assert not client.trailing_data[0], "bytes follow the answer"
    return status, body, isinstance(event, h11.EndOfMessage)


@given(pipelines(REQUEST_HEADERS), cuts)
def test_proper_requests_arrive_as_they_were_sent_however_they_are_split(pipeline, cuts):
    (requests, data), bench = pipeline, Bench()

    received = bench.play(split(data, cuts))

    assert (bench.forwarded, statuses(received)) == (requests, [200] * len(requests))


@given(mutated(pipelines(REQUEST_HEADERS + FRAMING_HEADERS).map(lambda both: both[1]), SYNTAX), cuts)
def test_no_bytes_from_a_client_can_be_read_in_two_ways(data, cuts):
    at_once, in_pieces = Bench(), Bench()

    assert statuses(in_pieces.play(split(data, cuts))) == statuses(at_once.play([data]))
    assert in_pieces.forwarded == at_once.forwarded


@given(answers(ORDINARY_HEADERS), cuts)
def test_a_proper_answer_arrives_as_it_was_sent_however_it_is_split(answer, cuts):
    status, body, data = answer

    assert read_strictly(Bench(split(data, cuts)).play([CHAT])) == (status, body, True)


@given(mutated(answers(ORDINARY_HEADERS + FRAMING_HEADERS).map(lambda all_three: all_three[2]), SYNTAX), cuts)
def test_any_bytes_from_a_replica_give_a_proper_answer_or_a_cut_connection(data, cuts):
    bench = Bench(split(data, cuts))

    _, _, is_whole = read_strictly(bench.play([CHAT]))

    assert is_whole or bench.was_hung_up_on
