"""Lets a web page read capq's own answers, if the replicas would let it read theirs.

capq has no list of origins. It asks a replica, as a browser would, and remembers the answer.
"""

from __future__ import annotations

import asyncio
from time import monotonic
from typing import NamedTuple

from capq.admission.admission import StartTask
from capq.apis.http import Head, Headers, Request
from capq.frontend.downstream.interface import Downstream
from capq.frontend.filters.held import Holdable
from capq.frontend.upstream.calls import call
from capq.frontend.upstream.replicas import ReplicaClient, ReplicaClients
from capq.session.routes import RouteTable

FRESH_S = 60.0
ASK_TIMEOUT_S = 2.0
MAX_ORIGINS, MAX_ASKED_AT_ONCE = 1024, 16

_PERMISSIONS = (b"access-control-allow-origin", b"access-control-allow-credentials")
_EXPOSED = (b"access-control-expose-headers", b"x-request-id, request-id, retry-after, retry-after-ms")


class _Permission(NamedTuple):
    headers: Headers  # Empty for an origin that is turned away.
    at: float


class Origins:
    """What replicas allow each origin. An old answer stands while no replica can be asked."""

    def __init__(self, routes: RouteTable, replicas: ReplicaClients, start_task: StartTask) -> None:
        self._routes = routes
        self._replicas = replicas
        self._start_task = start_task
        self._known: dict[bytes, _Permission] = {}
        self._asking: dict[bytes, asyncio.Task[None]] = {}

    def permissions(self, origin: bytes) -> Headers:
        return self._known[origin].headers if origin in self._known else []

    def learn(self, origin: bytes, fields: dict[bytes, bytes]) -> None:
        """Takes the headers of a replica's answer to a request from that origin."""
        self._known.pop(origin, None)
        self._known[origin] = _Permission([(n, fields[n]) for n in _PERMISSIONS if n in fields], monotonic())
        if len(self._known) > MAX_ORIGINS:
            del self._known[next(iter(self._known))]

    def refresh(self, origin: bytes, path: str) -> asyncio.Task[None] | None:
        """Asks a replica about an origin if that is due and possible. Gives the task to wait for."""
        is_fresh = origin in self._known and monotonic() - self._known[origin].at < FRESH_S
        is_due = not (is_fresh or origin in self._asking) and len(self._asking) < MAX_ASKED_AT_ONCE
        if is_due and (replica := self._replica_for(path)):
            self._asking[origin] = self._start_task(self._ask(replica, origin, path))
        return self._asking.get(origin)

    def _replica_for(self, path: str) -> ReplicaClient | None:
        routes = self._routes
        pools = routes.under(path) or [pool for pool in routes.pools.values() if pool.protocol == "http"]
        return next((self._replicas.get(url, pool) for pool in pools for url in routes.up(pool, "")), None)

    async def _ask(self, replica: ReplicaClient, origin: bytes, path: str) -> None:
        headers = [(b"origin", origin), (b"access-control-request-method", b"POST")]
        try:
            reply = await call(replica, b"OPTIONS", path.encode("latin-1"), headers, b"", ASK_TIMEOUT_S)
            if 0 < reply.status < 500:
                self.learn(origin, reply.fields if reply.status < 300 else {})
        finally:
            del self._asking[origin]


class Cors(Holdable):
    """The filter for a request that has an `Origin`."""

    def __init__(self, client: Downstream, request: Request, path: str, origins: Origins) -> None:
        super().__init__(client)
        self._request = request
        self._path = path
        self._origin = request.fields[b"origin"]
        self._origins = origins

    def send(self, head: Head | None, data: bytes, end: bool, trailers: Headers | None = None) -> None:
        if head and b"x-capq-replica" in (fields := dict(head.headers)):
            if self._request.is_preflight:
                self._origins.learn(self._origin, fields if head.status < 300 else {})
        elif head and (task := self._origins.refresh(self._origin, self._path)):
            self.hold()
            task.add_done_callback(lambda _: self._send_own(head, data, end))
            return
        elif head:
            self._send_own(head, data, end)
            return
        super().send(head, data, end, trailers)

    def _send_own(self, head: Head, data: bytes, end: bool) -> None:
        if permissions := self._origins.permissions(self._origin):
            if self._request.is_preflight:  # No replica could answer it. The page is to learn why.
                asked = self._request.fields
                head, data = Head(204, []), b""
                head.headers += [
                    (b"access-control-allow-methods", asked[b"access-control-request-method"]),
                    (b"access-control-allow-headers", asked.get(b"access-control-request-headers", b"")),
                ]
            head.headers += [*permissions, _EXPOSED, (b"vary", b"origin")]
        self._client.send(head, data, end)
        self.let_go()
