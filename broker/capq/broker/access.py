"""Who may call the broker, and what each caller may do."""

from __future__ import annotations

import hmac
from base64 import b64decode
from collections.abc import Iterable
from enum import IntEnum
from ipaddress import ip_address
from urllib.parse import urlsplit

from capq.config.broker import BrokerConfig
from capq.net.addresses import is_loopback


class Access(IntEnum):
    NONE = 0
    READER = 1  # may inspect, but neither acquire nor administer
    OPERATOR = 2


def access_of(settings: BrokerConfig, authorization: str, certificate_names: Iterable[str] = ()) -> Access:
    """Gives the lesser of what the secret and the client's certificate allow. TLS has checked the latter."""
    given = _bearer_secret(authorization)
    if _matches(given, settings.read_token):
        return Access.READER
    if settings.token and not _matches(given, settings.token):
        return Access.NONE
    return Access.OPERATOR if set(settings.read_only_names).isdisjoint(certificate_names) else Access.READER


def may_scrape(settings: BrokerConfig, authorization: str) -> bool:
    """Says whether a caller may read the dashboard and metrics. Over plain HTTP, only secrets count."""
    if is_loopback(settings.admin_host) or not settings.checks_callers:
        return True
    given = _bearer_secret(authorization) or _basic_password(authorization)
    return _matches(given, settings.token) or _matches(given, settings.read_token)


def may_be_rebound(settings: BrokerConfig, host_header: str) -> bool:
    """Detects DNS rebinding. Loopback needs no secret, and any web site can point its name at 127.0.0.1."""
    if not is_loopback(settings.admin_host):
        return False
    try:
        host = urlsplit(f"//{host_header}").hostname or ""
        if host != "localhost" and not host.endswith(".localhost"):
            ip_address(host)
    except ValueError:
        return True
    return False


def _bearer_secret(authorization: str) -> bytes:
    scheme, _, given = authorization.partition(" ")
    return given.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""


def _basic_password(authorization: str) -> bytes:
    """Returns the password of HTTP Basic authentication, which browsers use. The user name is ignored."""
    scheme, _, given = authorization.partition(" ")
    try:
        return b64decode(given).partition(b":")[2] if scheme.lower() == "basic" else b""
    except ValueError:
        return b""


def _matches(given: bytes, secret: str | None) -> bool:
    return bool(secret and hmac.compare_digest(given, secret.encode()))
