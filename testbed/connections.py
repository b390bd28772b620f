"""Client connections that a test controls to the byte: HTTP/1.1, and HTTP/2 with prior knowledge."""

import asyncio
import collections

import h2.config
import h2.connection
import h2.errors
import h2.events
import h2.exceptions
import h2.settings
import h11

from testbed.answer import Answer
from testbed.sockets import reset
from testbed.waiting import eventually


class Connection(asyncio.Protocol):
    def __init__(self, authority):
        self.authority = authority
        self.closed = False

    def connection_made(self, transport):
        self.transport = transport

    def write(self, data):
        if not self.transport.is_closing():
            self.transport.write(data)

    def stop_reading(self):
        self.transport.pause_reading()

    def resume_reading(self):
        self.transport.resume_reading()

    def close(self, *, rst=False):
        if rst:
            reset(self.transport)
        elif not self.closed:  # asyncio's `abort` raises if a close has just sent its last bytes.
            self.transport.abort()

    async def until_closed(self):
        await eventually(lambda: self.closed)


class Http1Connection(Connection):
    """An HTTP/1.1 connection. Use `request`; or `write` any bytes, and `expect` each answer to them."""

    def __init__(self, authority):
        super().__init__(authority)
        self.unparsed = b""
        self._expected = collections.deque()
        self._chunked = False

    def request(self, method, target, headers, body, end):
        headers = {"host": self.authority, **headers}
        self._chunked = not end and "content-length" not in headers
        if self._chunked:
            headers["transfer-encoding"] = "chunked"
        elif body or method == "POST":
            headers.setdefault("content-length", len(body))
        lines = [f"{method} {target} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
        self.write("\r\n".join([*lines, "", ""]).encode("latin-1") + self._framed(body, end))
        return self.expect(method)

    def upload(self, answer, data, end):
        self.write(self._framed(data, end))

    def expect(self, method="POST"):
        parser = h11.Connection(h11.CLIENT)
        parser.send(h11.Request(method=method, target="/", headers=[("host", self.authority)]))
        parser.send(h11.EndOfMessage())
        answer = Answer(self)
        self._expected.append((answer, parser))
        self.data_received(b"")
        if self.closed:
            self.connection_lost(None)
        return answer

    def _framed(self, data, end):
        if not self._chunked:
            return data
        return (b"%x\r\n%s\r\n" % (len(data), data) if data else b"") + (b"0\r\n\r\n" if end else b"")

    def data_received(self, data):
        self.unparsed += data
        while self.unparsed and self._expected:
            data, self.unparsed = self.unparsed, b""
            self._parse(data)

    def _parse(self, data):
        answer, parser = self._expected[0]
        parser.receive_data(data)
        answer.changes.announce()
        while (event := parser.next_event()) is not h11.NEED_DATA:
            if isinstance(event, h11.InformationalResponse):
                answer.interim.append(event.status_code)
            elif isinstance(event, h11.Response):
                answer.status = event.status_code
                answer.header_list = [(k.decode(), v.decode("latin-1")) for k, v in event.headers]
            elif isinstance(event, h11.Data):
                answer.body += event.data
            else:
                answer.finished = isinstance(event, h11.EndOfMessage)
                self.unparsed = parser.trailing_data[0]
                self._expected.popleft()
                return

    def eof_received(self):
        # A FIN ends a body that has no other framing, and cuts any other.
        if self._expected:
            try:
                self._parse(b"")
            except h11.RemoteProtocolError:
                return

    def connection_lost(self, error):
        self.closed = True
        while self._expected:
            answer, _ = self._expected.popleft()
            answer.cut = True
            answer.changes.announce()


class Http2Connection(Connection):
    """An HTTP/2 connection. Unlike h2 it goes on after a GOAWAY, and keeps the error code in `goaway`."""

    _GOAWAY = 7
    _WINDOW = 1 << 20

    def __init__(self, authority):
        super().__init__(authority)
        self.h2 = h2.connection.H2Connection(
            h2.config.H2Configuration(header_encoding="latin-1", validate_outbound_headers=False)
        )
        self.goaway = None
        self._answers = {}
        self._uploads = {}
        self._starved = {}
        self._buffer = bytearray()
        self.h2.initiate_connection()
        self.h2.update_settings({h2.settings.SettingCodes.INITIAL_WINDOW_SIZE: self._WINDOW})
        self.h2.increment_flow_control_window(64 * self._WINDOW)

    def request(self, method, target, headers, body, end, *, flush=True):
        headers = dict(headers)
        authority = headers.pop("host", self.authority)
        if end and body:
            headers.setdefault("content-length", len(body))
        pseudo = {":method": method, ":scheme": "http", ":authority": authority, ":path": target}
        answer = Answer(self, self.h2.get_next_available_stream_id())
        answer.cut = self.closed
        self._answers[answer.stream_id] = answer
        fields = [(name, str(value)) for name, value in (pseudo | headers).items()]
        self.h2.send_headers(answer.stream_id, fields, end_stream=end and not body)
        if body:
            self._uploads[answer.stream_id] = (memoryview(body), end)
            self._send_uploads()
        if flush:
            self.flush()
        return answer

    def upload(self, answer, data, end):
        unsent, _ = self._uploads.get(answer.stream_id, (b"", False))
        self._uploads[answer.stream_id] = (memoryview(bytes(unsent) + data), end)
        self._send_uploads()
        self.flush()

    def reset_stream(self, answer, *, flush=True):
        self.h2.reset_stream(answer.stream_id, h2.errors.ErrorCodes.CANCEL)
        self._cut(answer.stream_id)
        if flush:
            self.flush()

    def starve(self, answer):
        """Stops opening one stream's window, as a client does that has stopped reading it."""
        self._starved[answer.stream_id] = 0

    def feed(self, answer):
        self.h2.acknowledge_received_data(self._starved.pop(answer.stream_id), answer.stream_id)
        self.flush()

    def flush(self):
        self.write(self.h2.data_to_send())

    def data_received(self, data):
        self._buffer += data
        while len(self._buffer) >= (size := 9 + int.from_bytes(self._buffer[:3])):
            frame = bytes(self._buffer[:size])
            del self._buffer[:size]
            if frame[3] == self._GOAWAY:
                self.goaway = h2.errors.ErrorCodes(int.from_bytes(frame[13:17]))
                continue
            for event in self.h2.receive_data(frame):
                self._handle(event)
        self._send_uploads()
        self.flush()

    def _handle(self, event):
        answer = self._answers.get(getattr(event, "stream_id", None))
        if answer is None:
            return
        answer.changes.announce()
        if isinstance(event, h2.events.InformationalResponseReceived):
            answer.interim.append(int(event.headers[0][1]))
        elif isinstance(event, h2.events.ResponseReceived):
            (_, status), *answer.header_list = map(tuple, event.headers)
            answer.status = int(status)
        elif isinstance(event, h2.events.DataReceived):
            answer.body += event.data
            if event.stream_id in self._starved:
                self._starved[event.stream_id] += event.flow_controlled_length
            else:
                self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
        elif isinstance(event, h2.events.StreamEnded):
            answer.finished = True
            del self._answers[event.stream_id]
        elif isinstance(event, h2.events.StreamReset):
            answer.reset_code = event.error_code
            self._cut(event.stream_id)

    def _send_uploads(self):
        for stream_id, (data, end) in list(self._uploads.items()):
            del self._uploads[stream_id]
            try:
                while data and (window := self.h2.local_flow_control_window(stream_id)) > 0:
                    size = min(window, self.h2.max_outbound_frame_size)
                    self.h2.send_data(stream_id, bytes(data[:size]), end_stream=end and size >= len(data))
                    data, end = data[size:], end and size < len(data)
                if data:
                    self._uploads[stream_id] = (data, end)
                elif end:
                    self.h2.end_stream(stream_id)
            except h2.exceptions.StreamClosedError:
                continue

    def _cut(self, stream_id):
        answer = self._answers.pop(stream_id)
        answer.cut = True
        answer.changes.announce()

    def connection_lost(self, error):
        self.closed = True
        for stream_id in list(self._answers):
            self._cut(stream_id)
