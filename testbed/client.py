"""One way to make requests over HTTP/1.1 and HTTP/2."""

import asyncio
import json

from testbed.connections import Http1Connection, Http2Connection
from testbed.prompts import CHAT, chat
from testbed.waiting import eventually

PROTOCOLS = {"h1": Http1Connection, "h2": Http2Connection}


class Client:
    """Sends requests. Each has a connection of its own, unless `over` names one from `connect`."""

    def __init__(self, url, protocol="h1"):
        self.url = url
        self.protocol = protocol
        self.authority = url.removeprefix("http://")
        self._connections = []

    async def connect(self):
        host, _, port = self.authority.rpartition(":")
        _, connection = await asyncio.get_running_loop().create_connection(
            lambda: PROTOCOLS[self.protocol](self.authority), host, int(port)
        )
        self._connections.append(connection)
        return connection

    async def send(self, body=None, *, path=CHAT, method="POST", headers=None, end=True, over=None):
        """Starts a request, by default a short chat, and returns its `Answer` without waiting for it."""
        body = chat() if body is None else body
        headers = dict(headers or {})
        if not isinstance(body, bytes):
            body = json.dumps(body).encode()
        if body:
            headers.setdefault("content-type", "application/json")
        return (over or await self.connect()).request(method, path, headers, body, end)

    async def send_many(self, count, body=None, **options):
        return [await self.send(body, **options) for _ in range(count)]

    async def post(self, body=None, **options):
        """Like `send`, but waits for the whole answer."""
        answer = await (await self.send(body, **options))
        if not options.get("over"):
            answer.connection.close()
        return answer

    async def get(self, path, method="GET", **options):
        return await self.post(b"", path=path, method=method, **options)

    async def status_of(self, path):
        return (await self.get(path)).status

    async def until_status(self, path, status):
        await eventually(lambda: self.status_of(path), equals=status)

    async def until_body_has(self, path, text):
        async def has_text():
            return text in (await self.get(path)).text

        await eventually(has_text)

    async def close(self):
        for connection in self._connections:
            connection.close()
        self._connections.clear()
        await asyncio.sleep(0)


async def statuses(answers):
    """Waits for each answer to finish."""
    return [(await answer).status for answer in answers]
