"""A busy loop keeps up with gRPC, and work that falls due at once is spread over its turns."""

import asyncio
import socket
import subprocess
import sys

import pytest

from capq.broker import wakeups
from capq.broker.pacer import Pacer

# In a process of its own, since gRPC's poller is shared by all the loops of one.
COUNT_SKIPS = """
import asyncio, grpc, uvloop
from capq.broker import wakeups

async def main():
    skip, calls = wakeups._skip_to_last_byte, []
    wakeups._skip_to_last_byte = lambda *arguments: calls.append(skip(*arguments))
    wakeups.keep_up_with_grpc(asyncio.get_running_loop())
    server = grpc.aio.server()
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        error = await asyncio.gather(channel.unary_unary("/no/method")(b""), return_exceptions=True)
    await server.stop(None)
    print(error[0].code().name, bool(calls))

uvloop.run(main())
"""


def test_grpcs_wake_ups_are_recognised():
    output = subprocess.check_output([sys.executable, "-c", COUNT_SKIPS], text=True, timeout=120)
    assert output.split() == ["UNIMPLEMENTED", "True"]


def test_all_wake_ups_but_the_last_are_skipped():
    reader, writer = socket.socketpair()
    with reader, writer:
        reader.setblocking(False)
        writer.sendall(b"1" * 200 + b"2")
        read = []
        wakeups._skip_to_last_byte(reader, lambda: read.append(reader.recv(1)))
    assert read == [b"2"]


@pytest.mark.anyio
async def test_a_pacer_lets_a_few_through_in_each_turn_in_their_order():
    pacer, passed = Pacer(2), []

    async def enter(number):
        await pacer.wait()
        passed.append(number)

    tasks = [asyncio.create_task(enter(number)) for number in range(7)]
    while not all(task.done() for task in tasks):
        before = len(passed)
        await asyncio.sleep(0)
        assert len(passed) - before <= 2
    assert passed == list(range(7))
