"""Sends the broker's HTTP requests to replicas. Those with TLS, a proxy or a body go through aiohttp."""

from __future__ import annotations

from typing import Any

import aiohttp

from capq.broker.probes.plain_get import MAX_ANSWER_BYTES, plain_get
from capq.net.proxies import proxy_for
from capq.net.tls import client_context, replica_files
from capq.protocol.messages import ReplicaInfo

_NOT_HTTP = "it closed the connection, or did not answer in HTTP"


class NoAnswer(Exception):
    """A request got no answer. Its text says why, and holds none of the request's headers."""


def new_http_session() -> aiohttp.ClientSession:
    """Makes a session that connects anew each time, which tests more and has no keep-alive race."""
    connector = aiohttp.TCPConnector(limit=0, force_close=True, use_dns_cache=False)
    return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())


async def request(
    http: aiohttp.ClientSession, access: ReplicaInfo, path: str, json: object = None
) -> tuple[int, bytes]:
    """Makes a GET, or with `json` a POST, and gives the answer's status and body. Raises NoAnswer."""
    url = access.advertised_url or access.url
    proxy = proxy_for(url, access.proxy)
    try:
        if json or proxy or url.startswith("https:"):
            return await _through_aiohttp(http, access, url + path, proxy, json)
        if answer := await plain_get(url, path, access.headers):
            return answer
    except aiohttp.ClientError as error:
        raise NoAnswer(_failure(error)) from None
    except OSError as error:
        raise NoAnswer(_connect_failure(error)) from None
    raise NoAnswer(_NOT_HTTP)


async def _through_aiohttp(
    http: aiohttp.ClientSession, access: ReplicaInfo, url: str, proxy: str, json: object
) -> tuple[int, bytes]:
    options: Any = {"headers": access.headers, "proxy": proxy or None}
    if url.startswith("https:"):
        options["server_hostname"] = access.tls_name or None
        try:
            options["ssl"] = client_context(replica_files(access), "http/1.1")
        except OSError as error:
            raise NoAnswer(f"its pool's tls files cannot be used: {error}") from None
    method, body = "POST" if json else "GET", bytearray()
    async with http.request(method, url, json=json, allow_redirects=False, **options) as answer:
        while len(body) < MAX_ANSWER_BYTES and (data := await answer.content.readany()):
            body += data
        return answer.status, bytes(body)


def _failure(error: aiohttp.ClientError) -> str:
    """Names a failure without the error's own text, which may repeat the request's headers."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its certificate was not accepted; the pool's tls.ca names another authority to trust"
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake failed; does it speak plain http://?"
    if isinstance(error, aiohttp.ClientProxyConnectionError | aiohttp.ClientHttpProxyError):
        return "its proxy cannot be reached, or refuses to connect to it"
    if isinstance(error, aiohttp.ClientConnectorError):
        return _connect_failure(error.os_error)
    return _NOT_HTTP


def _connect_failure(error: OSError) -> str:
    if isinstance(error, ConnectionRefusedError):
        return "it refuses connections"
    return f"connecting failed ({error.strerror or error})"
