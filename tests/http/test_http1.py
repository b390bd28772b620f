"""The corners of HTTP/1.1 that ordinary clients reach, and the framing that must be refused."""

import asyncio

import pytest

from testbed.canned import DONE
from testbed.prompts import CHAT, chat
from testbed.replica import replying

pytestmark = pytest.mark.anyio

H2C_OFFER = b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AAMAAABkAAQAAP__\r\n"
FIVE_BYTES = b"content-length: 5\r\n\r\nhello"
FIVE_BYTES_CHUNKED = b"transfer-encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n"


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    return await shared_lab.stack(capacity=4)


@pytest.fixture
async def connection(stack):
    return await stack.client("h1").connect()


def post(rest, target=b"/work", version=b"1.1"):
    return b"POST %s HTTP/%s\r\nhost: capq\r\n%s" % (target, version, rest)


async def trickle(connection, data):
    for byte in data:
        connection.write(bytes([byte]))
        await asyncio.sleep(0.001)


async def test_a_connection_serves_one_request_after_another(stack, connection):
    for stream in (False, True, False):
        assert (await stack.client().post(chat(stream=stream), over=connection)).status == 200

    assert len({call.connection_number for call in stack.replica.arrivals}) == 1


async def test_a_request_may_come_one_byte_at_a_time(stack, connection):
    await trickle(connection, post(FIVE_BYTES_CHUNKED, b"/work?in=pieces"))

    assert (await connection.expect()).json["target"] == "/work?in=pieces"
    assert stack.replica.arrivals[0].body == b"hello"


@pytest.mark.parametrize("body", [FIVE_BYTES, FIVE_BYTES_CHUNKED], ids=["length", "chunked"])
@pytest.mark.parametrize("in_pieces", [False, True], ids=["whole", "in pieces"])
async def test_an_offer_of_h2c_is_declined_without_losing_the_body(stack, connection, body, in_pieces):
    requests = post(H2C_OFFER + body) + post(FIVE_BYTES, b"/next")
    if in_pieces:
        await trickle(connection, requests)
    else:
        connection.write(requests)

    assert [(await connection.expect()).json["target"] for _ in range(2)] == ["/work", "/next"]
    assert [call.body for call in stack.replica.arrivals] == [b"hello", b"hello"]
    assert not stack.replica.arrivals[0].headers.keys() & {"upgrade", "http2-settings"}


async def test_pipelined_requests_are_answered_in_order(connection):
    targets = [b"/first", b"/-/live", b"/second", b"/third"]
    connection.write(b"".join(b"GET %s HTTP/1.1\r\nhost: capq\r\n\r\n" % target for target in targets))

    first, live, second, third = [await connection.expect("GET") for _ in targets]

    assert [answer.json["target"] for answer in (first, second, third)] == ["/first", "/second", "/third"]
    assert live.status == 200 and "x-capq-replica" not in live.headers


async def test_a_long_pipeline_of_capqs_own_routes_is_answered(connection):
    connection.write(b"GET /-/live HTTP/1.1\r\nhost: capq\r\n\r\n" * 1000)

    assert {(await connection.expect("GET")).status for _ in range(1000)} == {200}


async def test_a_client_that_pipelines_and_leaves_is_noticed(stack, connection):
    stack.replica.hold()
    connection.write(post(FIVE_BYTES) * 3)
    call = await stack.replica.next_call()

    connection.close()

    await call.until_abandoned()
    await stack.broker.until(in_flight=0, waiting=0)


async def test_a_client_that_expects_100_continue_is_told_to_go_on(stack, protocol):
    headers = {"expect": "100-continue", "content-length": 5}
    answer = await stack.client(protocol).send(b"", path="/work", headers=headers, end=False)

    await answer.changes.until(lambda: answer.interim, "100 Continue")
    answer.upload(b"hello")

    assert ((await answer).interim, answer.status) == ([100], 200)
    assert stack.replica.arrivals[0].body == b"hello"


async def test_a_replicas_interim_answer_is_not_taken_for_the_final_one(stack, client):
    def hint_first(call):
        call.write_raw(b"HTTP/1.1 103 Early Hints\r\nlink: </a>\r\n\r\n")
        call.reply(201, b"{}")

    stack.replica.script = hint_first

    answer = await client.post()

    assert (answer.status, answer.body) == (201, b"{}")
    assert "link" not in answer.headers


@pytest.mark.parametrize("path", ["/", "/file", "/health", "/v1/models"])
async def test_head_gets_no_body_and_keeps_the_connection(stack, client, path):
    connection = await client.connect()

    answer = await client.get(path, "HEAD", over=connection)

    assert (answer.status, answer.body) == (200, b"")
    assert int(answer.headers["content-length"]) > 0
    assert (await client.post(over=connection)).status == 200


@pytest.mark.parametrize("status", [204, 304])
async def test_a_status_that_has_no_body_keeps_the_connection(stack, client, status):
    connection = await client.connect()
    stack.replica.script = lambda call: (call.begin(status, {}), call.end())

    answers = [await client.get("/file", over=connection) for _ in range(2)]

    assert [(answer.status, answer.body) for answer in answers] == [(status, b"")] * 2


async def test_an_http_10_client_gets_a_stream_without_chunks(connection):
    body = b'{"stream": true}'
    connection.write(b"POST %s HTTP/1.0\r\ncontent-length: %d\r\n\r\n%s" % (CHAT.encode(), len(body), body))

    answer = await connection.expect()

    assert "transfer-encoding" not in answer.headers
    assert answer.body.endswith(DONE)
    await connection.until_closed()


async def test_a_cut_stream_does_not_look_finished_to_an_http_10_client(stack, connection):
    stack.replica.hold()
    connection.write(post(FIVE_BYTES, version=b"1.0"))
    answer, call = connection.expect(), await stack.replica.next_call()
    call.begin(200, {"content-type": "text/plain"})
    call.write(b"Half of")
    await answer.until_body_has(b"Half of")

    call.die()

    assert (await answer.until_over()).cut


async def test_connection_close_is_honoured(connection):
    connection.write(post(b"connection: close\r\n" + FIVE_BYTES))

    assert (await connection.expect()).status == 200
    await connection.until_closed()


@pytest.mark.parametrize(
    ("target", "forwarded"),
    [(b"http://capq:7770/work?x=1", "/work?x=1"), (b"HTTP://capq", "/"), (b"http://capq?x=1", "/?x=1")],
)
async def test_an_absolute_target_goes_to_a_replica_like_any_other(connection, target, forwarded):
    connection.write(post(FIVE_BYTES, target))

    assert (await connection.expect()).json["target"] == forwarded


async def test_chunk_extensions_and_trailers_are_accepted(stack, connection):
    connection.write(post(b"transfer-encoding: chunked\r\n\r\n5;a=b\r\nhello\r\n0\r\nx-late: 1\r\n\r\n"))

    assert (await connection.expect()).status == 200
    (call,) = stack.replica.arrivals
    assert call.body == b"hello"
    assert "x-late" not in call.headers


MALFORMED = {
    "length and chunks": post(b"content-length: 5\r\n" + FIVE_BYTES_CHUNKED),
    "chunks and length": post(b"transfer-encoding: chunked\r\ncontent-length: 5\r\n\r\n0\r\n\r\n"),
    "two lengths": post(b"content-length: 4\r\n" + FIVE_BYTES),
    "a list of lengths": post(b"content-length: 5, 4\r\n\r\nhello"),
    "a signed length": post(b"content-length: +5\r\n\r\nhello"),
    "a negative length": post(b"content-length: -1\r\n\r\n"),
    "chunked is not last": post(b"transfer-encoding: chunked, gzip\r\n\r\n0\r\n\r\n"),
    "an unknown coding": post(b"transfer-encoding: rot13\r\n\r\nhello"),
    "a coding under chunked": post(b"transfer-encoding: gzip, chunked\r\n\r\n0\r\n\r\n"),
    "chunks in HTTP/1.0": post(FIVE_BYTES_CHUNKED, version=b"1.0"),
    "space before a colon": post(b"transfer-encoding : chunked\r\n" + FIVE_BYTES),
    "a folded header": post(b"x-a: 1\r\n transfer-encoding: chunked\r\n" + FIVE_BYTES),
    "a bare LF in a header": post(b"x-a: 1\ntransfer-encoding: chunked\r\n" + FIVE_BYTES),
    "a bad chunk size": post(b"transfer-encoding: chunked\r\n\r\n0x5\r\nhello\r\n0\r\n\r\n"),
    "a chunk past its size": post(b"transfer-encoding: chunked\r\n\r\n2\r\nhello\r\n0\r\n\r\n"),
    "both framings with h2c": post(H2C_OFFER + b"content-length: 5\r\n" + FIVE_BYTES_CHUNKED),
    "not HTTP": b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03",
}


@pytest.mark.parametrize("request_bytes", MALFORMED.values(), ids=MALFORMED)
async def test_a_malformed_or_ambiguous_request_is_refused_and_never_forwarded(
    stack, connection, request_bytes
):
    connection.write(request_bytes + post(FIVE_BYTES, b"/next"))

    answer = await connection.expect()

    assert answer.status in (400, 501)
    assert answer.error
    await connection.until_closed()
    assert connection.unparsed == b""
    assert stack.replica.arrivals == []


@pytest.mark.parametrize(
    "reply",
    [
        b"SSH-2.0-OpenSSH_9.2\r\n",
        b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\ncontent-length: 3\r\n\r\n{}",
        b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\ntransfer-encoding: chunked\r\n\r\n0\r\n\r\n",
    ],
    ids=["not HTTP", "two lengths", "length and chunks"],
)
async def test_a_malformed_answer_is_a_502(stack, client, reply):
    stack.replica.script = lambda call: call.write_raw(reply)

    answer = await client.post()

    assert answer.status == 502
    assert answer.error


async def test_bytes_after_an_answer_never_reach_the_next_client(stack, client):
    whole = b"HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\n%s"
    stack.replica.script = lambda call: call.write_raw(whole % b"first" + whole % b"stray")
    assert (await client.post()).text == "first"

    stack.replica.script = replying(200, b"second")

    assert (await client.post()).text == "second"
