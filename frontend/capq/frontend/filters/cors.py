"""Lets a web page read capq's own answers, if the replicas would let it read theirs.

capq has no list of origins. It asks a replica, as a browser would, and remembers the answer.
"""

from __future__ import annotations

import asyncio
from functools import partial
from time import monotonic
from typing import NamedTuple
from urllib.parse import unquote

from capq.admission.admission import StartTask
from capq.apis.http import Head, Headers, Request
from capq.frontend.downstream.interface import Sink
from capq.frontend.filters.held import Holdable
from capq.frontend.upstream.calls import call
from capq.frontend.upstream.replicas import ReplicaClient, ReplicaClients
from capq.session.routes import RouteTable

FRESH_S = 60.0
ASK_TIMEOUT_S = 2.0
MAX_ORIGINS, MAX_ASKED_AT_ONCE = 1024, 16

_PERMISSIONS = (b"access-control-allow-origin", b"access-control-allow-credentials")
_EXPOSED = (b"access-control-expose-headers", b"x-request-id, request-id, retry-after, retry-after-ms")


_Key = tuple[bytes, str]  # An origin, and a route prefix.


class _Permission(NamedTuple):
    headers: Headers  # Empty for an origin that is turned away.
    at: float


class Origins:
    """What replicas allow each origin. An old answer stands while no replica can be asked."""

    def __init__(self, routes: RouteTable, replicas: ReplicaClients, start_task: StartTask) -> None:
        self.routes = routes
        self._replicas = replicas
        self._start_task = start_task
        self._known: dict[_Key, _Permission] = {}
        self._asking: dict[_Key, asyncio.Task[object]] = {}

    def key(self, origin: bytes, path: str) -> _Key:
        """Pools may differ in whom they let in, but a browser tells them apart only by the path."""
        pools = self.routes.under(path)
        return origin, pools[0].route_prefix if pools else ""

    def permissions(self, key: _Key) -> Headers:
        return self._known[key].headers if key in self._known else []

    def learn(self, key: _Key, fields: dict[bytes, bytes]) -> None:
        """Takes the headers of a replica's answer to a request from that origin."""
        self._known.pop(key, None)
        self._known[key] = _Permission([(n, fields[n]) for n in _PERMISSIONS if n in fields], monotonic())
        if len(self._known) > MAX_ORIGINS:
            del self._known[next(iter(self._known))]

    def refresh(self, key: _Key, path: str) -> asyncio.Task[object] | None:
        """Asks a replica about an origin if that is due and possible. Gives the task to wait for."""
        is_fresh = key in self._known and monotonic() - self._known[key].at < FRESH_S
        is_due = not (is_fresh or key in self._asking) and len(self._asking) < MAX_ASKED_AT_ONCE
        if is_due and (replica := self._replica_for(path)):
            self._asking[key] = self._start_task(self._ask(replica, key, path))
        return self._asking.get(key)

    def _replica_for(self, path: str) -> ReplicaClient | None:
        routes = self.routes
        pools = routes.under(path) or [pool for pool in routes.pools.values() if pool.protocol == "http"]
        own = (pool for pool in pools if not pool.provider)
        return next((self._replicas.get(url, pool) for pool in own for url in routes.up(pool, "")), None)

    async def _ask(self, replica: ReplicaClient, key: _Key, path: str) -> None:
        headers = [(b"origin", key[0]), (b"access-control-request-method", b"POST")]
        try:
            reply = await call(replica, b"OPTIONS", path.encode("latin-1"), headers, b"", ASK_TIMEOUT_S)
            if 0 < reply.status < 500:
                self.learn(key, reply.fields if reply.status < 300 else {})
        finally:
            del self._asking[key]


class Cors(Holdable):
    """The filter for a request that has an `Origin`."""

    def __init__(self, sink: Sink, request: Request, path: str, origins: Origins) -> None:
        super().__init__(sink)
        self._request = request
        self._path = path
        self._origins = origins
        self._drops_body = False

    def start(self, head: Head) -> None:
        key, fields = self._origins.key(self._request.fields[b"origin"], self._path), dict(head.headers)
        pool = self._origins.routes.pools.get(unquote(fields.get(b"x-capq-pool", b"").decode()))
        # A provider knows no origins of ours.
        if b"x-capq-replica" in fields and not (pool and pool.provider):
            if head.status < 300 and _PERMISSIONS[0] in fields:  # A refusal may be of a header or a method.
                self._origins.learn(key, fields)
            return super().start(head)
        if task := self._origins.refresh(key, self._path):
            self.hold()
            task.add_done_callback(lambda _: self.let_go())
        return self._pass(partial(self._start_own, key, head))

    def end(self, data: bytes, trailers: Headers | None = None) -> None:
        self._pass(lambda: self._sink.end(b"" if self._drops_body else data, trailers))

    def _start_own(self, key: _Key, head: Head) -> None:
        if permissions := self._origins.permissions(key):
            if self._request.is_preflight:  # No replica could answer it. The page is to learn why.
                asked = self._request.fields
                head, self._drops_body = Head(204, []), True
                head.headers += [
                    (b"access-control-allow-methods", asked[b"access-control-request-method"]),
                    (b"access-control-allow-headers", asked.get(b"access-control-request-headers", b"")),
                ]
            head.headers += [*permissions, _EXPOSED, (b"vary", b"origin")]
        self._sink.start(head)
