"""Parses the URLs of callbacks, and checks them against the allowed hosts.

Parsers disagree about odd URLs, and a check with one and a request with another is how allow-lists are
fooled. So only the plainest spelling is accepted, and the URL to call is rebuilt from what was checked.
"""

from __future__ import annotations

import base64
import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from capq.net.addresses import DEFAULT_PORTS, bracketed, join

Host = tuple[str, int | None]

_AUTHORITY = r"(?P<host>[a-z0-9_][a-z0-9_.-]{0,253}|\[[0-9a-f:]+\])(?::(?P<port>[0-9]{1,5}))?"
_HOST = re.compile(_AUTHORITY, re.ASCII | re.IGNORECASE)
_URL = re.compile(
    rf"(?P<scheme>https?)://{_AUTHORITY}(?P<rest>[/?#][^\x00-\x1f\x7f\\]*)?", re.ASCII | re.IGNORECASE
)


@dataclass(frozen=True)
class Destination:
    scheme: str
    host: str
    port: int
    rest: str = field(repr=False)  # A webhook's path is often its secret.

    @classmethod
    def parse(cls, text: str) -> Destination:
        """Parses a URL. The ValueError omits the text, which may hold a secret."""
        if not (match := _URL.fullmatch(text.strip())):
            raise ValueError("expected a URL such as https://hooks.example.com/done, with no password in it")
        scheme, (host, port) = match["scheme"].lower(), _host_and_port(match)
        return cls(scheme, host, port or DEFAULT_PORTS[scheme], match["rest"] or "/")

    @property
    def address(self) -> str:
        return join(self.host, self.port)

    @property
    def origin(self) -> str:
        return f"{self.scheme}://{self.address}"

    @property
    def url(self) -> str:
        return self.origin + self.rest


class AllowList:
    """The hosts that callbacks may go to. An entry without a port allows every port of its host."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._hosts = set(map(allowed_host, entries))

    def __contains__(self, destination: Destination) -> bool:
        return not self._hosts.isdisjoint([(destination.host, destination.port), (destination.host, None)])


def allowed_host(text: str) -> Host:
    """Parses `HOST` or `HOST:PORT`. Raises ValueError with the likely fix."""
    if not (match := _HOST.fullmatch(bracketed(text) if text.count(":") > 1 and "[" not in text else text)):
        raise ValueError("expected an ASCII host such as example.com, with no scheme, path or wildcard")
    return _host_and_port(match)


def basic_auth(username: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{username}:{password}".encode(errors="replace")).decode()


def _host_and_port(match: re.Match[str]) -> Host:
    host, port = match["host"].lower(), int(match["port"]) if match["port"] else None
    if port is not None and not 0 < port < 65536:
        raise ValueError("expected a port from 1 to 65535")
    return str(ipaddress.IPv6Address(host[1:-1])) if host.startswith("[") else host, port
