"""Fetches the public keys of an issuer of JWTs, from `jwks` or by its OpenID configuration."""

from __future__ import annotations

import asyncio
import ssl
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from capq.admission.issuer_keys import FetchError
from capq.apis.http import is_valid_header
from capq.config.issuers import key_source
from capq.net.tls import TlsFiles, client_context
from capq.protocol.messages import Issuer

TIMEOUT_S = 10.0
MAX_ANSWER_BYTES = 1 << 20
CONFIGURATION_PATH = "/.well-known/openid-configuration"


class _Configuration(msgspec.Struct):
    issuer: str
    jwks_uri: str


async def fetch_keys(issuer: Issuer) -> bytes:
    """Gives the issuer's JWKS, unparsed. Raises FetchError."""
    try:
        async with asyncio.timeout(TIMEOUT_S):
            tls, token = await asyncio.to_thread(_read_files, issuer)
            if issuer.jwks:
                return await _get(issuer.jwks, tls, token)
            configuration = await _get(issuer.issuer.rstrip("/") + CONFIGURATION_PATH, tls, token)
            url = _keys_url(issuer, configuration)
            return await _get(url, tls, token if _origin(url) == _origin(issuer.issuer) else "")
    except TimeoutError:
        raise FetchError(f"it did not answer in {TIMEOUT_S:g} s") from None


def _read_files(issuer: Issuer) -> tuple[ssl.SSLContext, str]:
    """Reads them for each fetch, since Kubernetes replaces a pod's token."""
    try:
        tls = client_context(TlsFiles(issuer.ca), "http/1.1")
        token = Path(issuer.token_file).read_bytes().strip() if issuer.token_file else b""
    except OSError as error:
        raise FetchError(f"its `ca` or `token_file` cannot be read: {error}") from None
    if not (token.isascii() and is_valid_header(b"authorization", token)):
        raise FetchError("its `token_file` must have one line, with a token")
    return tls, token.decode()


def _keys_url(issuer: Issuer, configuration: bytes) -> str:
    try:
        told = msgspec.json.decode(configuration, type=_Configuration)
        url = key_source(told.jwks_uri)
    except (msgspec.MsgspecError, ValueError, RecursionError):
        raise FetchError("its OpenID configuration lacks an `issuer`, or an https `jwks_uri`") from None
    if told.issuer != issuer.issuer:
        raise FetchError(f"its OpenID configuration is that of {told.issuer[:200]!r}")
    if urlsplit(issuer.issuer).scheme == "https" and urlsplit(url).scheme != "https":
        raise FetchError("its OpenID configuration has a `jwks_uri` that is not https")
    return url


def _origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


async def _get(url: str, tls: ssl.SSLContext, token: str) -> bytes:
    """Follows no redirect, which could lead to a host that the settings would refuse."""
    import aiohttp  # Only a frontend that has issuers pays for it.

    headers = {"accept-encoding": "identity"} | ({"authorization": f"Bearer {token}"} if token else {})
    try:
        async with (
            aiohttp.ClientSession(auto_decompress=False) as http,
            http.get(url, headers=headers, ssl=tls, allow_redirects=False) as answer,
        ):
            if answer.status != 200:
                raise FetchError(f"{url} answered {answer.status}")
            body = bytearray()
            async for data in answer.content.iter_any():
                body += data
                if len(body) > MAX_ANSWER_BYTES:
                    raise FetchError(f"{url} gave more than {MAX_ANSWER_BYTES:,} bytes")
            return bytes(body)
    except aiohttp.ClientConnectorError as error:
        raise FetchError(f"{url} cannot be reached: {error.os_error}") from None
    except (aiohttp.ClientError, ValueError) as error:
        raise FetchError(f"{url} gave no whole answer ({type(error).__name__})") from None
