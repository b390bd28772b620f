"""A mock replica that keeps its own count of open requests, and does what a test tells it to.

A request is open from the end of its head until the answer ends or the connection does. Once its body is
in, the replica's `script` is called with the `Call`. The default answers as an engine would. After `hold()`
nothing is answered, and the test plays the replica's part: `call = await replica.next_call()`.
"""

import asyncio
import functools
import inspect
import json

import h11

from testbed.canned import WORDS, CannedAnswers
from testbed.sockets import LOOPBACK, ReservedPort, close_server, count_connected, reset
from testbed.waiting import Changes, eventually

MODEL = "tiny"

# A GET of one of these is the broker asking about the replica, and is not work.
PROBES = {
    *("/", "/health", "/healthz", "/ready", "/metrics", "/version", "/v1/models", "/v1/loads", "/props"),
    *("/slots", "/info", "/server_info", "/get_server_info", "/api/version", "/api/tags", "/api/ps"),
}


class Call:
    """One request as the replica sees it, and the means to answer it."""

    def __init__(self, connection, request):
        self._connection = connection
        self._unsent = None
        self.replica = connection.replica
        self.connection_number = connection.number
        self.reused_connection = connection.calls > 0
        self.method = request.method.decode()
        self.target = request.target.decode()
        self.path = self.target.partition("?")[0]
        self.header_list = [(name.decode(), value.decode("latin-1")) for name, value in request.headers]
        self.headers = dict(self.header_list)
        self.body = bytearray()
        self.uploaded = False
        self.is_open = True
        self.abandoned = False
        self.prompt_tokens = self.cached_tokens = 0

    def __repr__(self):
        return f"<{self.method} {self.target} at {self.replica.url}>"

    @functools.cached_property
    def json(self):
        try:
            return json.loads(self.body)
        except (ValueError, RecursionError):
            return None

    def answer(self):
        """Answers as an engine would, or sends the rest of the stream that `stream` began."""
        if self._unsent is None:
            status, content = self.replica.answers.answer(self)
            if not isinstance(content, list):
                return self.reply(status, content)
            self.begin()
            self._unsent = content
        self.write(b"".join(self._unsent))
        return self.end()

    def stream(self, events=1):
        """Sends the next few events of an engine's streamed answer, and returns their bytes."""
        if self._unsent is None:
            _, self._unsent = self.replica.answers.answer(self)
            self.begin()
        data, self._unsent = b"".join(self._unsent[:events]), self._unsent[events:]
        self.write(data)
        return data

    def stream_to_first_content(self):
        data = self.stream()
        while WORDS[0].encode() not in data:
            data += self.stream()
        return data

    def reply(self, status=200, body=b"", headers=None):
        """Sends a whole answer: bytes, or anything else as JSON."""
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.begin(
            status, {"content-type": "application/json", "content-length": len(body), **(headers or {})}
        )
        self.write(b"" if self.method == "HEAD" else body)
        self.end()

    def begin(self, status=200, headers=None):
        """Sends a head, by default that of an event stream."""
        headers = {"content-type": "text/event-stream"} if headers is None else headers
        self._send(h11.Response(status_code=status, headers=[(k, str(v)) for k, v in headers.items()]))

    def write(self, data):
        if data:
            self._send(h11.Data(data=data))

    async def drain(self):
        """Waits until capq has taken most of what was written."""
        await self._connection.writable.wait()

    def end(self):
        if self.is_open:
            self._send(h11.EndOfMessage())
            self._connection.next_request()

    def write_raw(self, data):
        """Bypasses HTTP framing. Only `die` can end the call after this."""
        self._connection.transport.write(data)

    def die(self, *, rst=False):
        """Drops the connection, whatever has been sent."""
        self._connection.forget_call()
        if rst:
            reset(self._connection.transport)
        else:
            self._connection.transport.close()

    async def until_abandoned(self):
        """Waits for capq to close the connection while the request is open."""
        await eventually(lambda: self.abandoned)

    def _send(self, event):
        if self.is_open and not self._connection.transport.is_closing():
            self._connection.transport.write(self._connection.http.send(event))


def stay_silent(call):
    """Answers nothing. It is the script of a replica that is held."""


def replying(status, body=b"", headers=None):
    """A script that always gives the same answer."""
    return lambda call: call.reply(status, body, headers)


class Replica:
    """A scripted replica. `routes` maps the paths in PROBES to scripts, and those without one get 404."""

    def __init__(self, *, models=(MODEL,), api_key=None, tls=None, host=LOOPBACK, bind=LOOPBACK):
        self._port = ReservedPort()
        self._tls = tls
        self._bind = bind
        self._server = None
        self._changes = Changes()
        self._tasks = set()
        self.port = self._port.number
        self.url = f"{'https' if tls else 'http'}://{host}:{self.port}"
        self.models = list(models)
        self.api_key = api_key
        self.answers = CannedAnswers()
        self.connections = set()
        self.connections_made = 0
        self.open = []
        self.reset()

    def __repr__(self):
        return f"<Replica {self.url}>"

    def reset(self):
        """Forgets the last test's script and records."""
        self.script = Call.answer
        self.routes = {"/health": Call.reply, "/v1/models": self._list_models}
        self.arrivals = []
        self.probes = []
        self.errors = []
        self.peak = 0
        self._untaken = []

    def hold(self):
        self.script = stay_silent
        self._untaken = []

    def release(self):
        """Answers all that is open, and all that comes later."""
        self.script = Call.answer
        for call in [call for call in self.open if call.uploaded]:
            call.answer()

    async def next_call(self):
        """The oldest request with a whole body, since `hold`, that this method has not returned before."""
        await self._changes.until(lambda: self._untaken, f"a request to reach {self.url}")
        return self._untaken.pop(0)

    async def start(self):
        self._server = await asyncio.get_running_loop().create_server(
            lambda: _Connection(self), self._bind, self.port, ssl=self._tls, backlog=2048
        )
        return self

    async def stop(self):
        """Dies as a process would: the port refuses, connections drop and the cache is lost."""
        if self._server:
            await close_server(self._server)
        self._server = None
        self.answers = CannedAnswers()
        await self.hang_up()

    async def hang_up(self):
        """Closes every connection, so that the next request comes on a fresh one."""
        connections = set(self.connections)
        for connection in connections:
            connection.transport.abort()
        await eventually(lambda: connections.isdisjoint(self.connections))

    async def until_probed(self, times):
        """Waits for that many more health probes."""
        earlier = len(self.probes)
        await eventually(lambda: sum(probe.path == "/health" for probe in self.probes[earlier:]) >= times)

    async def until_open(self, count):
        await eventually(lambda: len(self.open), equals=count)

    async def close(self):
        await self.stop()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._port.close()

    def _list_models(self, call):
        entries = [
            {"id": model, "object": "model"} if isinstance(model, str) else model for model in self.models
        ]
        call.reply(200, {"object": "list", "data": entries})

    def _arrived(self, call):
        if _is_probe(call):
            self.probes.append(call)
            return
        self.arrivals.append(call)
        self.open.append(call)
        if len(self.open) > self.peak:
            # capq may close one connection and then use another, and this loop may hear of them in any order.
            self.peak = max(self.peak, count_connected(each._connection.transport for each in self.open))

    def _uploaded(self, call):
        """Runs the script. Returns its task, if it is async."""
        authorized = not self.api_key or call.headers.get("authorization") == f"Bearer {self.api_key}"
        if not authorized and call.path.startswith("/v1/"):
            return call.reply(401, {"error": {"message": "Wrong key."}})
        if _is_probe(call):
            result = self.routes[call.path](call) if call.path in self.routes else call.reply(404)
        else:
            self._untaken.append(call)
            self._changes.announce()
            result = self.script(call)
        if not inspect.iscoroutine(result):
            return None
        task = asyncio.create_task(result)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _is_probe(call):
    return call.method == "GET" and call.path in PROBES


class _Connection(asyncio.Protocol):
    """A connection from capq. h11 is strict, so each test also checks that capq speaks proper HTTP/1.1."""

    def __init__(self, replica):
        self.replica = replica
        self.http = h11.Connection(h11.SERVER, max_incomplete_event_size=1 << 20)
        self.writable = asyncio.Event()
        self.writable.set()
        self.calls = 0
        self._call = self._task = None

    def connection_made(self, transport):
        self.transport = transport
        self.replica.connections.add(self)
        self.replica.connections_made += 1
        self.number = self.replica.connections_made
        if self.replica._server is None:
            transport.abort()

    def data_received(self, data):
        self.http.receive_data(data)
        try:
            while (event := self.http.next_event()) not in (h11.NEED_DATA, h11.PAUSED):
                self._handle(event)
        except h11.RemoteProtocolError as error:
            self.replica.errors.append(error)
            self.transport.abort()

    def _handle(self, event):
        if isinstance(event, h11.Request):
            self._call = Call(self, event)
            self.calls += 1
            self.replica._arrived(self._call)
        elif isinstance(event, h11.Data) and self._call:
            self._call.body += event.data
        elif isinstance(event, h11.EndOfMessage) and self._call:
            self._call.uploaded = True
            self._task = self.replica._uploaded(self._call)

    def next_request(self):
        self.forget_call()
        if self.http.our_state is h11.DONE and self.http.their_state is h11.DONE:
            self.http.start_next_cycle()
        else:
            self.transport.close()

    def forget_call(self):
        call, self._call = self._call, None
        if call:
            call.is_open = False
            if not _is_probe(call):
                self.replica.open.remove(call)

    def connection_lost(self, error):
        if self._call:
            self._call.abandoned = True
        if self._task:
            self._task.cancel()
        self.forget_call()
        self.writable.set()
        self.replica.connections.discard(self)

    def pause_writing(self):
        self.writable.clear()

    def resume_writing(self):
        self.writable.set()


class Fleet(list):
    """Replicas that a test treats alike."""

    @property
    def urls(self):
        return [replica.url for replica in self]

    @property
    def open(self):
        return [call for replica in self for call in replica.open]

    @property
    def arrivals(self):
        return [call for replica in self for call in replica.arrivals]

    @property
    def peaks(self):
        return [replica.peak for replica in self]

    def that_served(self, answer):
        (replica,) = (replica for replica in self if replica.url == answer.replica)
        return replica

    def follow(self, script):
        for replica in self:
            replica.script = script

    def hold(self):
        for replica in self:
            replica.hold()

    def release(self):
        for replica in self:
            replica.release()

    async def until_open(self, count):
        await eventually(lambda: len(self.open), equals=count)

    async def next_call(self):
        replica = await eventually(lambda: next((each for each in self if each._untaken), None))
        return await replica.next_call()
