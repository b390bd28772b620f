"""WebSockets through the frontend, between aiohttp's client and its server."""

import asyncio
import contextlib
import os

import aiohttp
import pytest
from aiohttp import WSCloseCode, WSMsgType

from testbed.waiting import PATIENCE_S, eventually
from tests.other_products.websocket_application import GOODBYE, websocket_application

pytestmark = pytest.mark.anyio


@pytest.fixture
async def application(add_pool):
    async with websocket_application() as application:
        await add_pool(replicas=[application], capacity=1)
        yield application


@pytest.fixture
async def connect(stack):
    async def connect(path="/talk", **options):
        async with asyncio.timeout(PATIENCE_S):
            socket = await http.ws_connect(stack.frontend.url + path, max_msg_size=0, **options)
            opened.push_async_callback(socket.close)
            assert await socket.receive_str() == "welcome"
        return socket

    async with aiohttp.ClientSession() as http, contextlib.AsyncExitStack() as opened:
        yield connect


async def echo(socket, text):
    await socket.send_str(text)
    return await socket.receive_str(timeout=PATIENCE_S)


async def test_the_handshake_keeps_its_target_headers_subprotocol_and_extension(application, connect):
    socket = await connect("/talk?room=1", protocols=["echo"], compress=15, headers={"cookie": "a=b"})

    assert await echo(socket, "héllo") == "héllo"
    assert (socket.protocol, socket.compress) == ("echo", 15)
    assert [(each.path_qs, each.headers["cookie"]) for each in application.requests] == [
        ("/talk?room=1", "a=b")
    ]
    await socket.close()


@pytest.mark.parametrize("path", ["/v1/responses", "/app/generate"])
async def test_it_opens_on_a_path_that_is_spelled_like_inference(stack, add_pool, replica, path):
    await add_pool(replicas=[replica])
    switching = b"HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n"
    replica.script = lambda call: call.write_raw(switching)  # and then it waits for the client to speak
    connection = await stack.client().connect()

    connection.write(f"GET {path} HTTP/1.1\r\nhost: capq\r\n".encode() + switching.partition(b"\r\n")[2])

    assert (await eventually(lambda: connection.unparsed)).startswith(b"HTTP/1.1 101")
    connection.close()


async def test_large_messages_pass_both_ways(application, connect):
    socket, message = await connect(), os.urandom(12 << 20)

    await socket.send_bytes(message)

    assert await socket.receive_bytes(timeout=PATIENCE_S) == message
    await socket.close()


async def test_a_close_code_passes_either_way(application, connect):
    await (await connect()).close(code=WSCloseCode.GOING_AWAY)
    await eventually(lambda: application.close_codes, equals=[WSCloseCode.GOING_AWAY])

    socket = await connect()
    await socket.send_str("bye")

    assert (await socket.receive(timeout=PATIENCE_S))[:2] == (WSMsgType.CLOSE, GOODBYE)


async def test_it_holds_a_slot_until_it_closes(stack, application, connect):
    first = await connect()
    second = asyncio.create_task(connect())
    await stack.broker.until(in_flight=1, waiting=1)

    await first.close()

    assert await echo(await second, "my turn") == "my turn"
    await second.result().close()


async def test_a_refusal_is_relayed(application, connect):
    with pytest.raises(aiohttp.WSServerHandshakeError) as refusal:
        await connect("/forbidden")

    assert refusal.value.status == 403


async def test_a_replica_that_dies_does_not_seem_to_have_closed(application, connect):
    socket = await connect()

    application.requests[0].transport.abort()

    assert (await socket.receive(timeout=PATIENCE_S)).type in (WSMsgType.CLOSED, WSMsgType.ERROR)


async def test_only_the_tunnel_timer_ends_a_silent_one(stack, add_pool, application, connect):
    await add_pool(replicas=[application], timeouts={"first_byte": "50ms", "gap": "50ms", "tunnel": "1h"})
    socket = await connect()
    await asyncio.sleep(0.6)
    assert await echo(socket, "still here") == "still here"
    await socket.close()

    await add_pool(replicas=[application], timeouts={"tunnel": "1500ms"})
    socket = await connect()

    assert (await socket.receive(timeout=PATIENCE_S)).type in (WSMsgType.CLOSED, WSMsgType.ERROR)
    assert 'code="tunnel_timeout"' in (await stack.client().get("/metrics")).text
