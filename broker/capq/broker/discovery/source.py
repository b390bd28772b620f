"""What all sources of replicas have in common."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterable
from typing import Any

from capq.config.pools import MAX_REPLICAS, ReplicaConfig
from capq.net.addresses import DEFAULT_PORTS, join, replica_key

Found = dict[str, ReplicaConfig]  # by replica key
Answers = AsyncGenerator[Found, None]
"""A source yields the whole list whenever it may have changed, and ends only by raising DiscoveryError."""


class DiscoveryError(Exception):
    """A source failed. The message stays the same while the cause does, so that it is logged only once."""


def by_key(replicas: Iterable[ReplicaConfig]) -> Found:
    found: Found = {}
    for replica in replicas:
        found.setdefault(replica_key(replica.url), replica)
    if len(found) > MAX_REPLICAS:
        raise DiscoveryError(f"it names more than {MAX_REPLICAS} replicas")
    return found


def with_role(found: Found, role: str) -> Found:
    return {key: each.model_copy(update={"role": role}) for key, each in found.items()} if role else found


def at_ip(scheme: str, ip: str, port: int, path: str, host_name: str, **fields: Any) -> ReplicaConfig:
    """Describes one server behind a host name. Its URL has the address, but its certificate has the name."""
    if scheme == "https":
        host = host_name if port == DEFAULT_PORTS[scheme] else join(host_name, port)
        fields |= {"tls_name": host_name, "headers": {"host": host}}
    try:
        return ReplicaConfig(url=f"{scheme}://{join(ip, port)}{path}", **fields)
    except ValueError:
        raise DiscoveryError(f"{host_name} at {join(ip, port)} is not an address to call") from None
