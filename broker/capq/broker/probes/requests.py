"""Sends the broker's HTTP requests to replicas."""

from __future__ import annotations

from typing import Any

import aiohttp

from capq.net.proxies import proxy_for
from capq.net.tls import client_context, replica_files
from capq.protocol.messages import ReplicaInfo

MAX_ANSWER_BYTES = 16 << 20

REFUSED = "it refuses connections"


class NoAnswer(Exception):
    """A request got no answer. Its text says why, and holds none of the request's headers."""


class NobodyListens(NoAnswer):
    """The server's host has refused the connection."""


def new_http_session() -> aiohttp.ClientSession:
    """Makes a session that connects anew each time.

    A kept connection would still be answered by a server that accepts no more, and would hold a thread of a
    server such as llama.cpp.
    """
    connector = aiohttp.TCPConnector(limit=0, force_close=True, use_dns_cache=False)
    headers = {"user-agent": "capq", "accept-encoding": "identity"}
    return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar(), headers=headers)


async def request(
    http: aiohttp.ClientSession, access: ReplicaInfo, path: str, json: object = None, rank: int | None = None
) -> tuple[int, bytes]:
    """Makes a GET, or with `json` a POST, and gives the answer's status and body. Raises NoAnswer."""
    url = access.advertised_url or access.url
    headers = access.headers if rank is None else access.headers | {"x-data-parallel-rank": str(rank)}
    options: Any = {"headers": headers, "proxy": proxy_for(url, access.proxy) or None}
    if url.startswith("https:"):
        options["server_hostname"] = access.tls_name or None
        try:
            options["ssl"] = client_context(replica_files(access), "http/1.1")
        except OSError as error:
            raise NoAnswer(f"its pool's tls files cannot be used: {error}") from None
    method, body = "GET" if json is None else "POST", bytearray()
    try:
        async with http.request(method, url + path, json=json, allow_redirects=False, **options) as answer:
            while len(body) < MAX_ANSWER_BYTES and (data := await answer.content.readany()):
                body += data
            return answer.status, bytes(body)
    except (aiohttp.ClientError, OSError) as error:
        cause = _failure(error)
        raise (NobodyListens if cause == REFUSED else NoAnswer)(cause) from None


def _failure(error: aiohttp.ClientError | OSError) -> str:
    """Names a failure without the error's own text, which may repeat the request's headers."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its certificate was not accepted; the pool's tls.ca names another authority to trust"
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake failed; does it speak plain http://?"
    if isinstance(error, aiohttp.ClientProxyConnectionError | aiohttp.ClientHttpProxyError):
        return "its proxy cannot be reached, or refuses to connect to it"
    cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
    if isinstance(cause, aiohttp.ClientError):
        return "it closed the connection, or did not answer in HTTP"
    if isinstance(cause, ConnectionRefusedError):
        return REFUSED
    return f"connecting failed ({cause.strerror or cause})"
