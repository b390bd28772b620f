"""Replicas from DNS: A and AAAA records, or SRV records."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import anyio
import dns.exception
import dns.name
import dns.nameserver
import dns.resolver
from dns.message import Message, QueryMessage
from dns.rdatatype import RdataType

from capq.broker.discovery.source import Answers, DiscoveryError, Found, at_ip, by_key
from capq.config.discovery import DiscoveryConfig
from capq.config.pools import ReplicaConfig
from capq.net.addresses import DEFAULT_PORTS

QUERY_S = 5.0
UDP_BYTES = 1232


class _TcpFirst(dns.nameserver.Do53Nameserver):
    """Asks over TCP, and over UDP only if that fails. Consul trims a UDP answer, and does not say so."""

    def query(
        self, request: QueryMessage, timeout: float, source: str | None, source_port: int, *_: Any, **__: Any
    ) -> Message:
        try:
            return super().query(request, timeout / 2, source, source_port, max_size=True)
        except (OSError, EOFError, dns.exception.Timeout):
            return super().query(request, timeout / 2, source, source_port, max_size=False)


async def follow_dns(settings: DiscoveryConfig) -> Answers:
    while True:
        # The lookup runs in a thread, since parsing a thousand records would stall the loop.
        yield await anyio.to_thread.run_sync(look_up, settings, abandon_on_cancel=True)
        await anyio.sleep(settings.interval)


def look_up(settings: DiscoveryConfig) -> Found:
    """Resolves the name once. An unknown name gives no replicas, as a headless Service at zero pods does."""
    url = urlsplit(settings.dns or settings.srv or "")
    name = url.hostname or ""
    try:
        resolver = _resolver(settings)
        if settings.srv:
            return by_key(_services(resolver, name, url.scheme, url.path))
        port = url.port or DEFAULT_PORTS[url.scheme]
        return by_key(at_ip(url.scheme, ip, port, url.path, name) for ip in _addresses(resolver, name))
    except dns.resolver.LifetimeTimeout:
        raise DiscoveryError(f"no nameserver answered for {name} in {QUERY_S:g} s") from None
    except dns.resolver.NoNameservers:
        raise DiscoveryError(f"the nameservers failed, or refused to answer, for {name}") from None
    except dns.exception.DNSException as error:
        raise DiscoveryError(f"cannot look up {name}: {error}") from None


def _resolver(settings: DiscoveryConfig) -> dns.resolver.Resolver:
    """Builds a resolver. Each lookup gets a new one, so that a changed /etc/resolv.conf takes effect."""
    resolver = dns.resolver.Resolver(configure=not settings.nameservers)
    if servers := [urlsplit(f"//{address}") for address in settings.nameservers]:
        resolver.nameservers = [_TcpFirst(server.hostname or "", server.port or 0) for server in servers]
        resolver.domain = dns.name.root
    else:
        resolver.nameservers = [_TcpFirst(str(address), resolver.port) for address in resolver.nameservers]
    resolver.lifetime = QUERY_S
    resolver.use_edns(payload=UDP_BYTES)
    return resolver


def _records(resolver: dns.resolver.Resolver, name: str, kind: RdataType) -> tuple[list[Any], list[Any]]:
    """Returns the records of one type, and the answer's additional section."""
    try:
        answer = resolver.resolve(name, kind, search=True)
    except (dns.resolver.NXDOMAIN, dns.resolver.NoAnswer):
        return [], []
    return list(answer), answer.response.additional


def _addresses(resolver: dns.resolver.Resolver, name: str) -> list[str]:
    """Returns the IPv4 addresses, or else the IPv6 ones. With both, a server would get twice its capacity."""
    for family in (RdataType.A, RdataType.AAAA):
        if records := _records(resolver, name, family)[0]:
            return [record.address for record in records]
    return []


def _services(resolver: dns.resolver.Resolver, name: str, scheme: str, path: str) -> Iterator[ReplicaConfig]:
    """Yields the SRV targets of the best priority as addresses, since frontends may lack this nameserver."""
    records, extras = _records(resolver, name, RdataType.SRV)
    records = [record for record in records if record.target != dns.name.root]  # `.` means no service.
    first = min((record.priority for record in records), default=0)
    known = {each.name: [record.address for record in each] for each in extras if each.rdtype == RdataType.A}
    for record in records:
        if record.priority == first:
            if record.target not in known:
                known[record.target] = _addresses(resolver, record.target.to_text())
            for ip in known[record.target]:
                yield at_ip(scheme, ip, record.port, path, record.target.to_text(omit_final_dot=True))
