"""One spelling for each replica URL and broker address, so that one server is never counted as two."""

from __future__ import annotations

import ipaddress
import re
from urllib.parse import quote, urlsplit

FRONTEND_PORT = 7770
BROKER_PORT = 7771
ADMIN_PORT = 7772
BACKLOG = 4096
DEFAULT_PORTS = {"http": 80, "https": 443}

# SDKs want a base URL that ends in /v1, so that is what people paste. Requests bring their own.
_API_SUFFIX = re.compile(r"(/+v1(/chat/completions|/completions|/models|/messages|/responses)?)+$")
_OTHER_SCHEME = re.compile(r"(?!https?:)[a-z][a-z0-9+.-]*://[!-~]{1,1000}")
_HOST_NAME = re.compile(r"[a-z0-9_]([a-z0-9_.-]*[a-z0-9_.])?")


def http_url(text: str) -> str:
    url = replica_url(text)
    if not url.startswith(("http://", "https://")):
        raise ValueError(f"{text!r} must start with http:// or https://")
    return url


def replica_url(text: str) -> str:
    """Returns the canonical form of a replica's URL. Raises ValueError with the likely fix.

    A URL whose scheme is not HTTP's only names a replica that capq itself never calls.
    """
    text = text.strip()
    if "@" in text.partition("://")[2].partition("/")[0] or "@" in text.partition("/")[0]:
        raise ValueError("a replica's URL must not hold a password; use `api_key` or `headers`")
    if "?" in text or "#" in text:
        raise ValueError("a replica's URL takes no query or fragment; write it like http://gpu-1:8000")
    if _OTHER_SCHEME.fullmatch(text):
        return text
    scheme, host, port, path = _split(text, "http", example="http://gpu-1:8000")
    if scheme not in DEFAULT_PORTS:
        raise ValueError(f"{text!r} must start with http:// or https://")
    path = _API_SUFFIX.sub("", quote(path, safe="/%:@!$&'()*+,;=~").rstrip("/"))
    authority = bracketed(host) if port in (None, DEFAULT_PORTS[scheme]) else join(host, port or 0)
    return f"{scheme}://{authority}{path}"


def replica_key(url: str) -> str:
    """Returns a key that is equal for canonical URLs that certainly name the same server."""
    return re.sub(r"://(localhost|0\.0\.0\.0)(?=[:/]|$)", "://127.0.0.1", url)


def broker_addresses(text: str) -> list[str]:
    """Parses a comma-separated list into `HOST:PORT` addresses. Raises ValueError with the likely fix."""
    addresses = []
    for item in text.replace(",", " ").split() or [""]:
        if item.startswith("unix:"):
            addresses.append(item)
            continue
        if item.lstrip(":").isdigit():
            item = f"127.0.0.1:{item.lstrip(':')}"
        addresses.append(host_and_port(item, BROKER_PORT, "broker-host"))
    return addresses


def host_and_port(text: str, default_port: int, example_host: str) -> str:
    _, host, port, _ = _split(text, "tcp", example=f"{example_host}:{default_port}")
    return join(host, port or default_port)


def at_address(url: str, address: str) -> str:
    """Replaces the URL's host by that of `address`, and its port too if `address` has one."""
    parts = urlsplit(url)
    address = bracketed(address) if address.count(":") > 1 and "[" not in address else address
    _, host, port, _ = _split(address, "http", example="gpu-1.example.com")
    port = port or parts.port
    return parts._replace(netloc=join(host, port) if port else bracketed(host)).geturl()


def bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def join(host: str, port: int) -> str:
    return f"{bracketed(host)}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _split(text: str, default_scheme: str, example: str) -> tuple[str, str, int | None, str]:
    try:
        parts = urlsplit(text if "://" in text else f"{default_scheme}://{text}")
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
        if ":" in host:
            host = str(ipaddress.IPv6Address(host))
        elif not _HOST_NAME.fullmatch(host) or host.isdigit() or host in DEFAULT_PORTS or port == 0:
            raise ValueError
    except ValueError:
        raise ValueError(f"{text!r} has no valid host and port; write it like {example}") from None
    return parts.scheme, host, port, parts.path
