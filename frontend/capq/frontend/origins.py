"""How to reach each replica: its address, its headers, and its idle connections."""

from __future__ import annotations

import re
from time import monotonic

from capq.client.routes import RouteTable
from capq.frontend.dialing import Address
from capq.frontend.http import FOR_US, Headers, Request, message, without
from capq.frontend.upstream import Upstream
from capq.frontend.upstream_http1 import Http1Upstream
from capq.frontend.upstream_http2 import Http2Upstream
from capq.frontend.writes import Writes
from capq.protocol.messages import PoolRoute, ReplicaInfo

IDLE_S = 4.0  # engines close idle connections after 5 s
RANK_HEADER = b"x-data-parallel-rank"

_REWRITTEN = frozenset([b"x-request-id", b"x-capq-replica"])
_CREDENTIAL = re.compile("auth|key|token|secret|cookie|password")


class Origin:
    def __init__(self, info: ReplicaInfo, writes: Writes, *, speaks_http2: bool) -> None:
        self.info = info
        self.writes = writes
        self.speaks_http2 = speaks_http2
        self.address = address = Address(info, "h2" if speaks_http2 else "http/1.1")
        self.label = (b"x-capq-replica", info.url.encode())
        ours = {name.encode(): value.encode() for name, value in info.headers.items()}
        address.authority = ours.get(b"host", address.authority)
        self.own_headers = without(list(ours.items()), FOR_US | _REWRITTEN)
        is_read_by_proxy = address.proxy and not address.tls
        self.target_prefix = address.url.encode() if is_read_by_proxy else address.base_path
        proxy_headers = address.proxy_headers if is_read_by_proxy else []
        headers = [(b"host", address.authority), *self.own_headers, *proxy_headers]
        self.after_target = message(b" HTTP/1.1", headers).removesuffix(b"\r\n\r\n")
        self._dropped = _REWRITTEN | {name for name, _ in self.own_headers}
        if b"authorization" in ours:
            self._dropped |= {b"x-api-key"}
        if info.ranks > 1:
            self._dropped |= {RANK_HEADER}
        self._idle: dict[Upstream, None] = {}
        self._is_retired = False

    def forwarded(self, request: Request) -> Headers:
        """The client's headers that the replica gets."""
        dropped = self._dropped
        return request.headers if dropped.isdisjoint(request.fields) else without(request.headers, dropped)

    def new_upstream(self) -> Upstream:
        return Http2Upstream(self) if self.speaks_http2 else Http1Upstream(self)

    def take_idle(self) -> Upstream | None:
        """The most recently used, so that a surplus ages and is closed."""
        while self._idle:
            if not (upstream := self._idle.popitem()[0]).transport.is_closing():
                return upstream
        return None

    def put_back(self, upstream: Upstream) -> None:
        if self._is_retired:
            upstream.close()
        else:
            upstream.idle_since = monotonic()
            self._idle[upstream] = None

    def discard(self, upstream: Upstream) -> None:
        self._idle.pop(upstream, None)

    def close_idle(self, idle_by: float) -> None:
        while self._idle and (oldest := next(iter(self._idle))).idle_since <= idle_by:
            del self._idle[oldest]
            oldest.close()

    def retire(self) -> None:
        self._is_retired = True
        self.close_idle(monotonic())


class Origins:
    def __init__(self, routes: RouteTable, writes: Writes) -> None:
        self._writes = writes
        self._routes = routes
        self._origins: dict[tuple[str, str], Origin] = {}
        self._keyed_pools: dict[str, bool] = {}

    def get(self, url: str, pool: PoolRoute) -> Origin | None:
        """None if the replica has been removed since it was granted."""
        if (origin := self._origins.get((url, pool.protocol))) is None:
            info = self._routes.replicas.get(url) or (ReplicaInfo(url) if url == pool.fallback else None)
            if info:
                origin = self._origins[url, pool.protocol] = Origin(
                    info, self._writes, speaks_http2=pool.protocol == "grpc"
                )
        return origin

    def adds_keys(self, pool: PoolRoute) -> bool:
        if (keyed := self._keyed_pools.get(pool.name)) is None:
            names = (name for url in pool.replicas for name in self._routes.replicas[url].headers)
            keyed = self._keyed_pools[pool.name] = any(map(_CREDENTIAL.search, names))
        return keyed

    def routes_changed(self) -> None:
        self._keyed_pools.clear()
        for key, origin in list(self._origins.items()):
            if self._routes.replicas.get(origin.info.url) is not origin.info:
                self._origins.pop(key).retire()

    def sweep(self, now: float) -> None:
        for origin in self._origins.values():
            origin.close_idle(now - IDLE_S)
