"""How to call each replica: its address, its headers, and its idle connections."""

from __future__ import annotations

import re
from typing import Final
from urllib.parse import urlsplit

from msgspec.structs import replace

from capq.apis.http import Headers, without
from capq.engines import PROVIDER, engine_named
from capq.frontend.upstream import providers
from capq.frontend.upstream.connection import IdleConnections, Upstream
from capq.frontend.upstream.dialing import REPLICA_HEADER, ReplicaAddress
from capq.frontend.upstream.http1 import Http1Upstream
from capq.frontend.upstream.http2 import Http2Upstream
from capq.frontend.upstream.quirks import Quirks
from capq.frontend.writes import WriteCoalescer
from capq.protocol.messages import PoolRoute, ReplicaInfo
from capq.session.routes import RouteTable

IDLE_S: Final = 4.0  # Engines close idle connections after 5 s.
RANK_HEADER: Final = b"x-data-parallel-rank"

_ORIGIN: Final = re.compile(rb"(?:https?:)?//([^/?#]*)", re.IGNORECASE)


class ReplicaClient:
    """Opens and pools the connections to one replica."""

    def __init__(self, info: ReplicaInfo, writes: WriteCoalescer, *, speaks_http2: bool) -> None:
        self.info = info
        self.engine = engine_named(info.engine)
        self.is_provider = self.engine is PROVIDER
        self.quirks = Quirks()
        self.speaks_http2 = speaks_http2
        self.idle = IdleConnections()
        self._writes = writes
        self._address = ReplicaAddress(info, "h2" if speaks_http2 else "http/1.1")
        self._dropped = {REPLICA_HEADER, *(name for name, _ in self._address.own_headers)}
        if "authorization" in info.headers:
            self._dropped.add(b"x-api-key")
        if info.ranks > 1:
            self._dropped.add(RANK_HEADER)
        self._dropped_unless_trusted = self._dropped | {name.encode() for name in self.engine.unsafe_headers}

    def headers_for(
        self,
        headers: Headers,
        names: dict[bytes, bytes],
        request_id: bytes,
        rank: int | None,
        pool: PoolRoute,
    ) -> Headers:
        """Lists what a request carries besides the configured headers. `names` has those of `headers`."""
        dropped = self._dropped if pool.trust_clients else self._dropped_unless_trusted
        if self.is_provider:
            headers = without(providers.request_headers(headers), dropped)
        headers = without(headers, dropped) if any(name in names for name in dropped) else headers
        headers = [*headers, (b"x-request-id", request_id)]
        if self.info.ranks > 1 and rank is not None:
            headers.append((RANK_HEADER, b"%d" % rank))
        return headers

    def relocate(self, location: bytes) -> bytes:
        """Turns a URL on this replica into a path on capq, so that a client cannot go round the cap."""
        address, path = self._address, location
        if origin := _ORIGIN.match(location):
            own = (
                address.authority,
                urlsplit(self.info.url).netloc.encode(),
                urlsplit(address.url).netloc.encode(),
            )
            if _without_default_port(origin[1]) not in map(_without_default_port, own):
                return location
            path = location[origin.end() :]
        elif not location.startswith(b"/"):
            return location
        if path.startswith(address.base_path + b"/"):
            path = path.removeprefix(address.base_path)
        return b"/" + path.lstrip(b"/\\")  # With two slashes it would name a host.

    def new_upstream(self) -> Upstream:
        return (Http2Upstream if self.speaks_http2 else Http1Upstream)(self._address, self._writes, self.idle)


class ReplicaClients:
    """Keeps a `ReplicaClient` for each replica in use, for as long as it is called in the same way."""

    def __init__(self, routes: RouteTable, writes: WriteCoalescer) -> None:
        self._writes = writes
        self._routes = routes
        self._clients: dict[tuple[str, str], ReplicaClient] = {}

    def get(self, url: str, pool: PoolRoute) -> ReplicaClient | None:
        """Returns None if the replica has been removed since it was granted."""
        if (client := self._clients.get((url, pool.protocol))) is None:
            info = self._routes.replicas.get(url) or (ReplicaInfo(url) if url == pool.fallback else None)
            if info:
                client = ReplicaClient(info, self._writes, speaks_http2=pool.protocol == "grpc")
                self._clients[url, pool.protocol] = client
        return client

    def routes_changed(self) -> None:
        for key, client in list(self._clients.items()):
            info = self._routes.replicas.get(client.info.url)
            if info and _how_to_call(info) == _how_to_call(client.info):
                client.info = info
            else:
                self._clients.pop(key).idle.retire()

    def sweep(self, now: float) -> None:
        for client in self._clients.values():
            client.idle.close_idle_by(now - IDLE_S)


def _how_to_call(info: ReplicaInfo) -> ReplicaInfo:
    """Blanks what changes in a running replica. Its state stays in, since its connections die with it."""
    return replace(info, models={}, listings={}, learned_slots=0, context_length=0, lists_models=False)


def _without_default_port(authority: bytes) -> bytes:
    return authority.lower().removesuffix(b":80").removesuffix(b":443")
