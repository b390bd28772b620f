"""A real worker and a real broker core, with a client and a replica that are only buffers."""

import asyncio
from unittest.mock import Mock, patch

import h11

from capq.config.frontend import FrontendConfig
from capq.frontend.downstream.http1 import Http1Connection
from capq.frontend.upstream.http2 import Http2Upstream
from capq.frontend.worker import Worker
from testbed.core.stage import A, BrokerStage, Peer

OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok"
SETTINGS = FrontendConfig()


class Wire(asyncio.Transport):
    """One of the worker's sockets."""

    def __init__(self, protocol):
        super().__init__({"socket": Mock(["setsockopt"])})
        self.written = b""
        self.has_ended = False  # the worker will write no more
        self._protocol = protocol
        self._is_closing = False
        protocol.connection_made(self)

    def feed(self, data):
        if not self._is_closing:
            self._protocol.data_received(data)

    def feed_and_hang_up(self, pieces):
        for piece in pieces:
            self.feed(piece)
        self.close()

    def write(self, data):
        assert not self.has_ended
        self.written += data

    def can_write_eof(self):
        return True

    def write_eof(self):
        self.has_ended = True

    def close(self):
        if not self._is_closing:
            self._is_closing = self.has_ended = True
            asyncio.get_running_loop().call_soon(self._protocol.connection_lost, None)

    abort = close

    def is_closing(self):
        return self._is_closing

    def set_protocol(self, protocol):
        self._protocol = protocol

    def get_write_buffer_size(self):
        return 0

    def pause_reading(self):
        """Bytes that were read already still arrive, so the worker has to cope with more anyway."""

    resume_reading = pause_reading


class ReplicaWire(Wire):
    """It reads with h11, which is strict: whatever a client sent, a replica must get proper HTTP/1.1."""

    def __init__(self, protocol, bench):
        self._bench = bench
        self._http = h11.Connection(h11.SERVER, max_incomplete_event_size=1 << 20)
        super().__init__(protocol)

    def write(self, data):
        self._http.receive_data(data)
        while data and (event := self._http.next_event()) is not h11.NEED_DATA:
            assert event is not h11.PAUSED, "bytes follow the request"
            if isinstance(event, h11.Request):
                self._request, self._body = event, b""
            elif isinstance(event, h11.Data):
                self._body += event.data
            else:
                assert not self._http.trailing_data[0], "bytes follow the request"
                self._bench.forwarded.append((self._request.method, self._request.target, self._body))
                self._http = h11.Connection(h11.SERVER, max_incomplete_event_size=1 << 20)
                asyncio.get_running_loop().call_soon(self._answer)
                return

    def _answer(self):
        if self._bench.answer is None:
            self.feed(OK.removesuffix(b"ok") if self._request.method == b"HEAD" else OK)
        else:
            self.feed_and_hang_up(self._bench.answer)


class Bench:
    """The replica sends the pieces of `answer` and hangs up. Without one, it says `ok` and stays."""

    def __init__(self, answer=None, protocol="http"):
        self.answer = answer
        self.forwarded = []  # the method, target and body of each whole request
        self._broker = BrokerStage({A: 2}, protocol=protocol)
        self._errors = []

    def play(self, pieces):
        """Sends them from a client that then leaves, and checks that nothing is left. Returns what it got."""
        with patch("capq.frontend.upstream.connection.dial", self._dial):
            asyncio.run(self._play(pieces))
        return self.received

    async def _play(self, pieces):
        asyncio.get_running_loop().set_exception_handler(lambda _, context: self._errors.append(context))
        worker = Worker(SETTINGS, self._carry_session, None)
        driver = asyncio.create_task(worker.driver.connector.run())
        while not worker.routes.is_populated:
            await asyncio.sleep(0)
        client = Wire(Http1Connection(worker.server))
        for piece in pieces:
            client.feed(piece)
            await self._settle()
        self.received, self.was_hung_up_on = client.written, client.has_ended
        client.close()
        await self._settle()
        driver.cancel()

        assert (self._broker.in_flight(), worker.driver.session.waiting) == (0, {})
        assert (worker.server.connections, worker.services.bodies.held_bytes) == (set(), 0)

    async def _settle(self):
        """A request takes a few turns of the loop, and a piece may hold several."""
        for _ in range(40):
            await asyncio.sleep(0)
        for context in self._errors:
            raise context.get("exception") or AssertionError(context)

    async def _dial(self, address, upstream, **options):
        if isinstance(upstream, Http2Upstream):
            asyncio.get_running_loop().call_soon(Wire(upstream).feed_and_hang_up, self.answer or ())
        else:
            asyncio.get_running_loop().call_soon(ReplicaWire, upstream, self)

    async def _carry_session(self, opened):
        peer = Peer(self._broker)

        def send(messages):
            peer.says(*messages)
            receive(peer.hears(object))

        receive = opened(send)
        await asyncio.Event().wait()
