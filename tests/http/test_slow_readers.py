"""The `write` timer cuts a client that has stopped reading, and not one that reads slowly."""

import asyncio
import socket
import time

import h2.connection
import h2.events
import h2.settings
import pytest

from testbed.replica import replying
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

SIZE = 12 << 20
WRITE_S = 3
PIECE = 10_000


def read_slowly(port, opening, take):
    """Reads 100 kB a second for over twice the timer, and then the rest. Returns the body's size."""
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16 << 10)  # Its kernel must not read ahead.
        client.connect(("127.0.0.1", port))
        client.sendall(opening)
        size, slow_until = 0, time.monotonic() + 2.5 * WRITE_S
        while size < SIZE and (data := client.recv(PIECE)):
            count, reply = take(data)
            size += count
            client.sendall(reply)
            time.sleep(len(data) / 100_000 if time.monotonic() < slow_until else 0)
        return size


def over_http1():
    return b"GET /file HTTP/1.1\r\nhost: capq\r\n\r\n", lambda data: (data.count(0), b"")


def over_http2(window):
    machine = h2.connection.H2Connection()
    machine.initiate_connection()
    machine.update_settings({h2.settings.SettingCodes.INITIAL_WINDOW_SIZE: window})
    machine.increment_flow_control_window(window)
    head = {":method": "GET", ":scheme": "http", ":authority": "capq", ":path": "/file"}
    machine.send_headers(1, list(head.items()), end_stream=True)

    def take(data):
        events = machine.receive_data(data)
        assert not any(isinstance(each, h2.events.StreamReset) for each in events)
        count = sum(len(each.data) for each in events if isinstance(each, h2.events.DataReceived))
        machine.acknowledge_received_data(count, 1)
        return count, machine.data_to_send()

    return machine.data_to_send(), take


async def test_steady_readers_are_not_cut_and_one_that_stops_is(lab, protocol):
    stack = await lab.stack(settings={"frontend.timeouts.write": WRITE_S})
    stack.replica.script = replying(200, bytes(SIZE), {"content-type": "application/octet-stream"})
    port = int(stack.frontend.url.rpartition(":")[2])
    readers = [over_http1()] if protocol == "h1" else [over_http2(1 << 20), over_http2(16 << 20)]
    stopped = await stack.client(protocol).connect()
    stopped.stop_reading()
    await stack.client(protocol).send(b"", path="/file", method="GET", over=stopped)

    sizes = await asyncio.gather(*(asyncio.to_thread(read_slowly, port, *each) for each in readers))

    assert sizes == [SIZE] * len(readers)
    await eventually(lambda: stack.replica.open, equals=[])
    await stack.broker.until(in_flight=0)
