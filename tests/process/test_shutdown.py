"""SIGTERM drains a frontend: readiness falls, idle connections close, and open requests finish."""

import signal
import socket

import psutil
import pytest
from h2.errors import ErrorCodes

from testbed.canned import chat_event
from testbed.client import statuses
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio


async def test_open_and_queued_requests_finish_before_the_process_exits(lab, link):
    stack = await lab.stack(capacity=2, link=link)
    http1, http2, process = stack.client("h1"), stack.client("h2"), stack.frontend.process
    idle = [await client.connect() for client in (http1, http2)]
    for client, connection in zip((http1, http2), idle, strict=True):
        await client.post(over=connection)
    stack.replica.hold()
    streams = [(await stack.open_stream(client))[0] for client in (http1, http2)]
    queued = [await client.send() for client in (http1, http2)]
    await stack.broker.until(in_flight=2, waiting=2)

    process.signal(signal.SIGTERM)

    for connection in idle:
        await connection.until_closed()
    await eventually(lambda: streams[1].connection.goaway, equals=ErrorCodes.NO_ERROR)
    assert process.running
    stack.replica.release()
    assert [(await stream).is_whole_chat_stream for stream in streams] == [True, True]
    assert await statuses(queued) == [200, 200]
    assert queued[0].headers["connection"] == "close"
    assert await process.exit_code() == 0


def has_hung_up(process, connection):
    """Whether it has closed its side. The client cannot tell, since that news waits behind the answer."""
    client = connection.transport.get_extra_info("sockname")
    try:
        sockets = psutil.Process(process.pid).net_connections("tcp")
    except psutil.NoSuchProcess:
        return True
    return not any(each.raddr == client and each.status == psutil.CONN_ESTABLISHED for each in sockets)


async def test_a_slow_reader_gets_the_end_of_its_answer(lab, protocol):
    stack = await lab.stack()
    stack.replica.hold()
    answer, call = await stack.open_stream(stack.client(protocol))
    # So small a buffer leaves the end in the frontend's kernel, where a reset would destroy it.
    answer.connection.transport.get_extra_info("socket").setsockopt(
        socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16
    )
    answer.connection.stop_reading()
    call.write(chat_event("x" * 900_000))
    call.answer()

    stack.frontend.process.signal(signal.SIGTERM)
    await eventually(lambda: has_hung_up(stack.frontend.process, answer.connection))
    answer.connection.resume_reading()

    assert (await answer).is_whole_chat_stream
    assert await stack.frontend.process.exit_code() == 0


async def test_readiness_falls_while_requests_are_still_served(lab):
    stack = await lab.stack(settings={"frontend.drain_delay": "1h"})
    client = stack.client()

    stack.frontend.process.signal(signal.SIGTERM)

    await client.until_status("/-/healthz", 503)
    assert "drain" in (await client.get("/-/healthz")).text
    assert await client.status_of("/-/ready") == 503
    assert await client.status_of("/-/live") == 200
    assert (await client.post()).status == 200


async def test_the_hard_stop_cuts_what_is_left_and_frees_its_slots(lab):
    settings = {"frontend.drain_timeout": "300ms"}
    stack = await lab.stack(link="remote", settings=settings)
    stack.replica.hold()
    streams = [(await stack.open_stream(stack.client(protocol)))[0] for protocol in ("h1", "h2")]

    stack.frontend.process.signal(signal.SIGTERM)

    assert [(await stream.until_over()).cut for stream in streams] == [True, True]
    await stack.frontend.process.exit_code()
    await stack.broker.until(in_flight=0, sessions=0)


async def test_an_upload_that_has_begun_is_served(lab, protocol):
    stack = await lab.stack()
    client = stack.client(protocol)
    idle = await client.connect()
    await client.get("/-/live", over=idle)
    answer = await client.send(b"", path="/work", headers={"expect": "100-continue"}, end=False)
    await eventually(lambda: answer.interim)

    stack.frontend.process.signal(signal.SIGTERM)
    await idle.until_closed()
    answer.upload(b"hello")

    assert (await answer).status == 200
    assert await stack.frontend.process.exit_code() == 0


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT], ids=lambda how: how.name)
async def test_an_idle_capq_exits_cleanly(lab, how):
    process = (await lab.stack()).frontend.process

    process.signal(how)

    assert await process.exit_code() == 0
