"""An event loop that never sleeps, and whose connections are in memory."""

import asyncio
import contextlib
import itertools
import random
import secrets
import sys
import time
from collections import deque
from unittest.mock import patch

from capq.frontend.downstream.connection import Connection
from capq.frontend.exchange import Exchange

START_S = 1000.0
LONGEST_RUN_S = 300.0


class VirtualLoop(asyncio.BaseEventLoop):
    """`hosts` has what answers at each host's name: its `latency_s`, and `accept`, which gives a protocol."""

    def __init__(self):
        super().__init__()
        self.now = START_S
        self.hosts = {}
        self.new_server_protocol = None
        self._selector = self

    def time(self):
        return self.now

    def select(self, timeout):
        """Stands in for the selector, and moves the clock where that would wait."""
        self.now += timeout
        if self.now > START_S + LONGEST_RUN_S:
            raise TimeoutError("the run does not end")
        return []

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass

    async def create_server(self, new_protocol, **options):
        self.new_server_protocol = new_protocol
        return contextlib.ExitStack()  # The worker only closes it.

    async def create_connection(self, new_protocol, host, port, **options):
        server = self.hosts[host]
        await asyncio.sleep(2 * server.latency_s)
        return connect(self, protocol := new_protocol(), server.accept(), server.latency_s), protocol


def connect(loop, protocol, other_protocol, latency_s):
    """Joins two protocols, and gives the first one's transport."""
    one, other = Wire(loop, protocol, latency_s), Wire(loop, other_protocol, latency_s)
    one.peer, other.peer = other, one
    other_protocol.connection_made(other)
    protocol.connection_made(one)
    return one


class _Socket:
    def setsockopt(self, *option):
        pass


class Wire(asyncio.Transport):
    """One end of a connection. Bytes that its peer does not read pile up, until its writer is paused."""

    HIGH_WATER_BYTES = 400

    def __init__(self, loop, protocol, latency_s):
        super().__init__({"socket": _Socket(), "peername": ("127.0.0.1", 50000)})
        self.peer = None
        self.unsent_bytes = 0
        self._loop, self._protocol, self._latency_s = loop, protocol, latency_s
        self._coming, self._come = deque(), deque()  # Bytes, b"" for the end, or the error of a reset.
        self._is_closing = self._is_paused = self._is_throttled = False

    def write(self, data):
        if data and not self._is_closing:
            self._send(bytes(data))
            if self.peer._is_paused:
                self.unsent_bytes += len(data)
            if self.unsent_bytes > self.HIGH_WATER_BYTES and not self._is_throttled:
                self._is_throttled = True
                self._protocol.pause_writing()

    def can_write_eof(self):
        return True

    def write_eof(self):
        self._send(b"")

    def close(self):
        self._end(b"")

    def abort(self):
        self._end(ConnectionResetError())

    def reset_and_listen(self, seconds):
        """Resets the peer now, but goes on reading what is on its way."""
        if not self._is_closing:
            self._send(ConnectionResetError())
            self._loop.call_later(seconds, self.abort)

    def is_closing(self):
        return self._is_closing

    def set_protocol(self, protocol):
        self._protocol = protocol

    def get_write_buffer_size(self):
        return self.unsent_bytes

    def set_write_buffer_limits(self, high=None, low=None):
        pass

    def pause_reading(self):
        self._is_paused = True

    def resume_reading(self):
        self._is_paused = False
        self._loop.call_soon(self._catch_up)

    def _end(self, news):
        if not self._is_closing:
            self._is_closing = True
            self._send(news)
            self._loop.call_soon(self._protocol.connection_lost, None)

    def _send(self, news):
        self.peer._coming.append(news)
        self._loop.call_later(self._latency_s, self.peer._arrive)

    def _arrive(self):
        self._come.append(self._coming.popleft())
        self._read()

    def _catch_up(self):
        self._read()
        writer = self.peer
        if not self._is_paused:
            writer.unsent_bytes, was_throttled, writer._is_throttled = 0, writer._is_throttled, False
            if was_throttled and not writer._is_closing:
                writer._protocol.resume_writing()

    def _read(self):
        while self._come and not (self._is_paused or self._is_closing):
            news = self._come.popleft()
            if isinstance(news, Exception):
                self._is_closing = True
                self._protocol.connection_lost(news)
            elif news:
                while self._come and type(self._come[0]) is bytes and self._come[0]:
                    news += self._come.popleft()  # One read takes all that has piled up.
                self._protocol.data_received(news)
            elif not self._protocol.eof_received():
                self.close()


@contextlib.contextmanager
def repeatable(loop, seed):
    """Gives capq the loop's clock, and takes from it all that differs between two runs of a seed."""
    source, numbers, known = random.Random(seed), itertools.count(), {}

    def hash_by_age(thing):
        """The sweep goes through sets of these, in an order that would otherwise follow their addresses."""
        if id(thing) not in known:
            known[id(thing)] = next(numbers), thing
        return known[id(thing)][0]

    modules = [vars(module) for name, module in sys.modules.items() if name.startswith("capq.")]
    clocked = [names for names in modules if names.get("monotonic") is time.monotonic]
    with contextlib.ExitStack() as stack:
        for names in clocked:
            names["monotonic"] = loop.time
            stack.callback(names.update, monotonic=time.monotonic)
        stack.enter_context(patch("capq.frontend.legs.versions.time", loop.time))  # It dates an answer.
        for module in ("connector", "spool"):  # They date usage.
            stack.enter_context(patch(f"capq.session.{module}.time", loop.time))
        for kind in (Exchange, Connection):
            stack.enter_context(patch.object(kind, "__hash__", hash_by_age))
        stack.enter_context(patch("capq.session.driver.Random", lambda: source))
        stack.enter_context(patch.object(secrets, "randbelow", source.randrange))
        stack.enter_context(patch.object(secrets, "token_bytes", source.randbytes))
        stack.callback(random.setstate, random.getstate())
        random.seed(seed)
        yield
