"""Opens a connection to a replica: directly or through a forward proxy, with or without TLS."""

from __future__ import annotations

import asyncio
import ssl
from base64 import b64encode
from functools import partial
from urllib.parse import unquote_to_bytes, urlsplit

from capq.apis.http import NOT_FORWARDED, Headers, message, without
from capq.net.addresses import DEFAULT_PORTS, join
from capq.net.proxies import proxy_for
from capq.net.tls import client_context, replica_files
from capq.protocol.messages import ReplicaInfo

MAX_PROXY_HEAD_BYTES = 16 << 10
REPLICA_HEADER = b"x-capq-replica"  # It is between capq and its clients, so no replica gets it.


class ReplicaAddress:
    """Where a replica is, and what every request to it has in common."""

    def __init__(self, info: ReplicaInfo, alpn: str) -> None:
        self.url = info.advertised_url or info.url
        parts = urlsplit(self.url)
        self.scheme, self.authority, self.base_path = parts.scheme, parts.netloc.encode(), parts.path.encode()
        self.host, self.port = parts.hostname or "", parts.port or DEFAULT_PORTS[parts.scheme]
        self.tls = partial(client_context, replica_files(info), alpn) if parts.scheme == "https" else None
        self.tls_name = info.tls_name or self.host
        self.proxy = urlsplit(proxy) if (proxy := proxy_for(self.url, info.proxy)) else None
        self.proxy_headers: Headers = []
        if self.proxy and self.proxy.username:
            login = unquote_to_bytes(f"{self.proxy.username}:{self.proxy.password or ''}")
            self.proxy_headers = [(b"proxy-authorization", b"Basic " + b64encode(login))]

        configured = {name.encode(): value.encode() for name, value in info.headers.items()}
        self.authority = configured.get(b"host", self.authority)
        self.own_headers = without(list(configured.items()), NOT_FORWARDED | {REPLICA_HEADER})
        # In HTTP/1.1, these two stand around the target of each request.
        is_read_by_proxy = self.proxy and not self.tls
        self.before_target = self.url.encode() if is_read_by_proxy else self.base_path
        headers = [
            (b"host", self.authority),
            *self.own_headers,
            *(self.proxy_headers if is_read_by_proxy else ()),
        ]
        self.after_target = message(b" HTTP/1.1", headers).removesuffix(b"\r\n\r\n")


async def dial(address: ReplicaAddress, protocol: asyncio.Protocol, *, is_opaque: bool) -> None:
    """Connects by host and port. Cancelling a connect on a ready-made socket can close another descriptor."""
    loop, proxy = asyncio.get_running_loop(), address.proxy
    if proxy is None:
        tls, name = (address.tls(), address.tls_name) if address.tls else (None, None)
        await loop.create_connection(
            lambda: protocol, address.host, address.port, ssl=tls, server_hostname=name
        )
        return
    host, port = proxy.hostname or "", proxy.port or DEFAULT_PORTS["http"]
    if is_opaque or address.tls:
        await _tunnel(address, host, port, protocol)
    else:
        await loop.create_connection(lambda: protocol, host, port)


def dial_failure(error: BaseException) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate was not accepted ({error.verify_message})"
    if isinstance(error, ConnectionRefusedError):
        return "it refused the connection"
    return f"connecting failed ({getattr(error, 'strerror', None) or error or type(error).__name__})"


async def _tunnel(
    address: ReplicaAddress, proxy_host: str, proxy_port: int, protocol: asyncio.Protocol
) -> None:
    loop = asyncio.get_running_loop()
    transport, opening = await loop.create_connection(_TunnelOpening, proxy_host, proxy_port)
    try:
        target = join(address.host, address.port).encode()
        transport.write(message(b"CONNECT %b HTTP/1.1" % target, [(b"host", target), *address.proxy_headers]))
        await opening.answered
        if address.tls:
            secured = await loop.start_tls(
                transport, opening, address.tls(), server_hostname=address.tls_name
            )
            assert secured
            transport = secured
        if transport.is_closing():
            raise OSError("its proxy closed the tunnel")
    except BaseException:
        transport.abort()
        raise
    transport.set_protocol(protocol)
    protocol.connection_made(transport)
    if opening.early:
        protocol.data_received(opening.early)


class _TunnelOpening(asyncio.Protocol):
    def __init__(self) -> None:
        self.answered: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.early = b""  # what the replica sent before we took over, such as HTTP/2 settings

    def data_received(self, data: bytes) -> None:
        self.early += data
        head, blank_line, rest = self.early.partition(b"\r\n\r\n")
        if not self.answered.done() and (blank_line or len(head) > MAX_PROXY_HEAD_BYTES):
            self.early, status = rest, head[9:12].decode("latin-1")
            if blank_line and status.startswith("2"):
                self.answered.set_result(None)
            else:
                self.answered.set_exception(OSError(f"its proxy answered {status!r}"))

    def connection_lost(self, error: Exception | None) -> None:
        if not self.answered.done():
            self.answered.set_exception(OSError("its proxy closed the connection"))
