"""How to reach each replica: its address, its headers, and its idle connections."""

from __future__ import annotations

import ssl
from functools import cache
from time import monotonic
from urllib.parse import urlsplit

from capq.client.routes import RouteTable
from capq.frontend.http import HOP_BY_HOP, Request, header_lines, hop_by_hop
from capq.frontend.upstream import Upstream
from capq.protocol.addresses import DEFAULT_PORTS
from capq.protocol.messages import ReplicaInfo

IDLE_S = 4.0  # engines close idle connections after 5 s

_REWRITTEN = HOP_BY_HOP | {b"content-length", b"expect", b"x-request-id"}
_RANK = b"x-data-parallel-rank"


class Origin:
    def __init__(self, info: ReplicaInfo) -> None:
        url = urlsplit(info.url)
        self.info = info
        self.host = url.hostname or ""
        self.port = url.port or DEFAULT_PORTS[url.scheme]
        self.tls = _tls_context() if url.scheme == "https" else None
        self.label = (b"x-capq-replica", info.url.encode())
        self._base_path = url.path.encode()
        ours = {b"host": url.netloc.encode()} | {k.encode(): v.encode() for k, v in info.headers.items()}
        ours = {name: value for name, value in ours.items() if name not in _REWRITTEN}
        self._own_lines = header_lines(list(ours.items()))
        self._dropped = _REWRITTEN | ours.keys()
        if b"authorization" in ours:
            self._dropped |= {b"x-api-key"}
        if info.ranks > 1:
            self._dropped |= {_RANK}
        self._idle: dict[Upstream, None] = {}
        self._is_retired = False

    def request_head(self, request: Request, request_id: bytes, rank: int, length: int | None) -> bytes:
        dropped = hop_by_hop(request.headers, request.fields, self._dropped)
        lines = [b"%b: %b\r\n" % header for header in request.headers if header[0] not in dropped]
        if length is None:
            lines.append(b"transfer-encoding: chunked\r\n")
        elif length or request.method not in (b"GET", b"HEAD") or b"content-length" in request.fields:
            lines.append(b"content-length: %d\r\n" % length)
        if self.info.ranks > 1:
            lines.append(b"%b: %d\r\n" % (_RANK, rank))
        return b"%b %b%b HTTP/1.1\r\n%b%bx-request-id: %b\r\n\r\n" % (
            request.method,
            self._base_path,
            request.target,
            self._own_lines,
            b"".join(lines),
            request_id,
        )

    def take_idle(self) -> Upstream | None:
        """The most recently used, so that a surplus ages and is closed."""
        return self._idle.popitem()[0] if self._idle else None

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
    def __init__(self, routes: RouteTable) -> None:
        self._routes = routes
        self._origins: dict[str, Origin] = {}
        self._keyed_pools: dict[str, bool] = {}

    def get(self, url: str) -> Origin | None:
        """None if the replica has been removed since it was granted."""
        origin = self._origins.get(url)
        if origin is None and (info := self._routes.replicas.get(url)):
            origin = self._origins[url] = Origin(info)
        return origin

    def adds_keys(self, pool: str) -> bool:
        """Any header that we add may be a credential."""
        if (keyed := self._keyed_pools.get(pool)) is None:
            routes = self._routes
            keyed = self._keyed_pools[pool] = any(
                routes.replicas[u].headers for u in routes.pools[pool].replicas
            )
        return keyed

    def routes_changed(self) -> None:
        self._keyed_pools.clear()
        for url, origin in list(self._origins.items()):
            if self._routes.replicas.get(url) is not origin.info:
                self._origins.pop(url).retire()

    def sweep(self, now: float) -> None:
        for origin in self._origins.values():
            origin.close_idle(now - IDLE_S)


@cache
def _tls_context() -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.set_alpn_protocols(["http/1.1"])
    return context
