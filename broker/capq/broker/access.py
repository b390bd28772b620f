"""Who may call the broker, and with which role."""

from __future__ import annotations

import hmac
from collections.abc import Iterable
from enum import IntEnum

from capq.config.broker import BrokerConfig
from capq.protocol.addresses import is_loopback


class Role(IntEnum):
    NONE = 0
    READER = 1  # may inspect, but neither acquire nor administer
    OPERATOR = 2


def role_of(settings: BrokerConfig, authorization: str, certificate_names: Iterable[str] = ()) -> Role:
    """The lesser of what the token and the client's certificate allow. TLS has checked the certificate."""
    if _is_bearer_of(authorization, settings.read_token):
        return Role.READER
    if settings.token and not _is_bearer_of(authorization, settings.token):
        return Role.NONE
    return Role.OPERATOR if set(settings.read_only_names).isdisjoint(certificate_names) else Role.READER


def may_scrape(settings: BrokerConfig, authorization: str) -> bool:
    """The metrics are plain HTTP, so no certificate can stand in for a token there."""
    if is_loopback(settings.admin_host) or not settings.checks_callers:
        return True
    return _is_bearer_of(authorization, settings.token) or _is_bearer_of(authorization, settings.read_token)


def _is_bearer_of(authorization: str, token: str | None) -> bool:
    scheme, _, given = authorization.partition(" ")
    if not token or scheme.lower() != "bearer":
        return False
    return hmac.compare_digest(given.strip().encode(errors="replace"), token.encode())
