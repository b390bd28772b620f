"""Small requests that capq makes to a replica for itself."""

from __future__ import annotations

import asyncio
from typing import NamedTuple

from capq.apis.errors import HttpError
from capq.apis.http import Headers, Request
from capq.frontend.retry import Failure
from capq.frontend.upstream.replicas import ReplicaClient

MAX_REPLY_BYTES = 64 << 20


class Reply(NamedTuple):
    status: int  # It is 0 if no whole answer came in time.
    fields: dict[bytes, bytes]
    body: bytes
    failure: Failure | None = None  # Set if the connection failed.


NO_REPLY = Reply(0, {}, b"")


async def call(
    replica: ReplicaClient, method: bytes, target: bytes, headers: Headers, body: bytes, timeout_s: float
) -> Reply:
    """Makes a request on a new connection, and waits for the whole answer."""
    started = Call(replica, method, target, headers, body)
    try:
        return await asyncio.wait_for(started.reply, timeout_s)
    except TimeoutError:
        return NO_REPLY
    finally:
        started.close()


class Call:
    """A request on a connection of its own, which closes when `reply` is done."""

    def __init__(
        self, replica: ReplicaClient, method: bytes, target: bytes, headers: Headers, body: bytes
    ) -> None:
        self.reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self.upstream = replica.new_upstream()
        self._request, self._body = Request(method, target, headers, {}, len(body)), body
        self._head, self._received = NO_REPLY, bytearray()
        self.upstream.listener, self.upstream.may_be_reused = self, False
        self.upstream.connect(is_opaque=False)

    def close(self) -> None:
        self._end(NO_REPLY)

    def upstream_ready(self) -> None:
        self.upstream.begin(self._request, self._request.headers, len(self._body), self._body, True)

    def upstream_head(self, status: int, headers: Headers, fields: dict[bytes, bytes], sized: bool) -> None:
        self._head = Reply(status, fields, b"")

    def upstream_data(self, data: bytes) -> None:
        self._received += data
        if len(self._received) > MAX_REPLY_BYTES:
            self._end(NO_REPLY)

    def upstream_end(self, data: bytes, trailers: Headers | None = None) -> None:
        self._end(self._head._replace(body=bytes(self._received + data)))

    def upstream_lost(self, failure: Failure, cause: str) -> None:
        self._end(NO_REPLY._replace(failure=failure))

    def upstream_not_tried(self, error: HttpError) -> None:
        self._end(NO_REPLY)

    def upstream_busy(self, busy: bool) -> None:
        pass

    def _end(self, reply: Reply) -> None:
        self.upstream.close()
        if not self.reply.done():
            self.reply.set_result(reply)
