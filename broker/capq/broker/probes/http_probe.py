"""Probes an HTTP replica, and reads what its engine tells of itself."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import aiohttp
import anyio

from capq.broker.core import Probe, ReplicaView
from capq.engines import engine_named, recognition
from capq.engines.engine import EngineFacts
from capq.net.proxies import proxy_for
from capq.net.tls import client_context, replica_files
from capq.protocol.messages import ReplicaInfo

MAX_ANSWER_BYTES = 16 << 20


class _BadTlsFiles(aiohttp.ClientError):
    pass


def new_http_session() -> aiohttp.ClientSession:
    """Makes a session that connects anew each time, which tests more and has no keep-alive race."""
    connector = aiohttp.TCPConnector(limit=0, force_close=True, use_dns_cache=False)
    return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())


async def probe_http(http: aiohttp.ClientSession, replica: ReplicaView) -> tuple[Probe, str]:
    """Gives a verdict, and its cause if it is a bad one."""
    settings = replica.settings.health
    path = settings.path or engine_named(replica.facts.engine).probe_path
    try:
        with anyio.fail_after(settings.timeout):
            status, _ = await _get(http, replica.access, path)
    except TimeoutError:
        is_doubtful = replica.url.startswith("https:") and not replica.was_ever_up
        hint = "; does it speak plain http://?" if is_doubtful else ""
        return Probe.TIMED_OUT, f"GET {path} got no answer in {settings.timeout:g} s{hint}"
    except aiohttp.ClientError as error:
        return Probe.FAILED, _failure(error)
    if status == 407:
        return Probe.FAILED, "its proxy wants a login"
    # A service that has no such path has still shown that it is alive.
    if status < (400 if settings.path else 500) or (status == 501 and not settings.path):
        return Probe.PASSED, ""
    return Probe.LOADING if status == 503 else Probe.FAILED, f"GET {path} answered {status}"


async def read_facts(
    http: aiohttp.ClientSession, replica: ReplicaView, *, search: bool
) -> tuple[EngineFacts, bool]:
    """Reads a replica's facts, and says whether it answered in full. The rest stays as known."""
    facts = replica.facts
    with suppress(aiohttp.ClientError), anyio.move_on_after(replica.settings.health.timeout):
        status, body = await _get(http, replica.access, "/v1/models")
        if status == 503:
            return facts, False  # It is still loading.
        facts = replace(facts, refuses_key=status in (401, 403))
        if status == 200:
            models = recognition.parse_models(body)
            facts = replace(facts, models=models, engine=facts.engine or recognition.engine_of(models))
        return await recognition.read_engine(
            partial(_fetch, http, replica.access), facts, search=search
        ), True
    return facts, False


async def _fetch(http: aiohttp.ClientSession, access: ReplicaInfo, path: str) -> bytes:
    with suppress(aiohttp.ClientError):
        status, body = await _get(http, access, path)
        return body if status == 200 else b""
    return b""


async def _get(http: aiohttp.ClientSession, access: ReplicaInfo, path: str) -> tuple[int, bytes]:
    url, body = access.advertised_url or access.url, bytearray()
    options: Any = {"headers": access.headers, "proxy": proxy_for(url, access.proxy) or None}
    if url.startswith("https:"):
        options["server_hostname"] = access.tls_name or None
        try:
            options["ssl"] = client_context(replica_files(access), "http/1.1")
        except OSError as error:
            raise _BadTlsFiles(f"its pool's tls files cannot be used: {error}") from None
    async with http.get(url + path, allow_redirects=False, **options) as answer:
        while len(body) < MAX_ANSWER_BYTES and (data := await answer.content.readany()):
            body += data
        return answer.status, bytes(body)


def _failure(error: aiohttp.ClientError) -> str:
    """Names a failure without the error's own text, which may repeat the request's headers."""
    if isinstance(error, _BadTlsFiles):
        return str(error)
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its certificate was not accepted; the pool's tls.ca names another authority to trust"
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake failed; does it speak plain http://?"
    if isinstance(error, aiohttp.ClientProxyConnectionError | aiohttp.ClientHttpProxyError):
        return "its proxy cannot be reached, or refuses to connect to it"
    if isinstance(error, aiohttp.ClientConnectorError):
        refused = isinstance(error.os_error, ConnectionRefusedError)
        return "it refuses connections" if refused else f"connecting failed ({error.os_error.strerror})"
    return "it closed the connection, or did not answer in HTTP"
