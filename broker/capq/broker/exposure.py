"""Finds the secrets that a broker would let cross a network in the clear."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from urllib.parse import urlsplit

from capq.broker.overlay import Overlay
from capq.config.broker import BrokerConfig
from capq.config.election import election_target
from capq.config.pools import PoolConfig, ReplicaConfig
from capq.net.addresses import at_address, is_loopback
from capq.net.credentials import has_credential
from capq.net.proxies import proxy_for

OR_INSECURE = "or, on a network that you trust, pass --insecure (`broker.insecure: true`)"


class Exposed(Exception):
    """A run-time change would let a key cross a network in the clear."""


def has_key(pool: PoolConfig, replica: ReplicaConfig) -> bool:
    return bool(pool.api_key or replica.api_key or has_credential(replica.headers))


def has_keys(pool: PoolConfig) -> bool:
    return bool(pool.api_key) or any(has_key(pool, replica) for replica in pool.replicas)


def of_pools(settings: BrokerConfig, pools: Mapping[str, PoolConfig]) -> Iterator[str]:
    for name, pool in pools.items():
        if has_keys(pool) and not settings.insecure:
            cause = _to_frontends(settings) or _to_discovered(pool)
            causes = [cause] if cause else (of_replica(settings, pool, each) for each in pool.replicas)
            yield from (f"pool {name!r}: {each}" for each in causes if each)


def of_replica(settings: BrokerConfig, pool: PoolConfig, replica: ReplicaConfig) -> str:
    """Says how the replica's key would be exposed. Empty if it would not."""
    if settings.insecure or not has_key(pool, replica):
        return ""
    if replica.url.startswith("http:") and not all(map(_is_local, _hops(pool, replica))):
        return f"the key of {replica.url} would cross the network without TLS. Use https://, {OR_INSECURE}"
    return _to_frontends(settings)


def of_stored_changes(settings: BrokerConfig, overlay: Overlay) -> Iterator[str]:
    """Judges the keys that were set at run time, which an election stores."""
    if not (cause := to_etcd(settings, "a key that is set at run time")):
        return
    for name, fields in overlay.pool_changes.items():
        if fields and has_keys(PoolConfig.model_construct(**fields)):
            yield f"pool {name!r}: {cause}"
    for changes in overlay.replica_changes.values():
        yield from (f"{key}: {cause}" for key, fields in changes.items() if fields and fields.get("api_key"))


def to_etcd(settings: BrokerConfig, secret: str) -> str:
    """Says how a secret that is sent to etcd would be exposed. Empty if it would not."""
    if settings.insecure or not settings.elect or any(settings.etcd.tls.files):
        return ""
    target = election_target(settings.elect)
    if target.kind != "etcd" or all(_is_local(f"//{place}") for place in target.places):
        return ""
    return f"{secret} would cross the network to etcd without TLS. Set `broker.etcd.tls`, {OR_INSECURE}"


def _to_frontends(settings: BrokerConfig) -> str:
    if settings.tls.cert or is_loopback(settings.host or "127.0.0.1"):
        return ""
    cause = f"a broker on {settings.host} would send the replicas' keys to frontends without TLS"
    return f"{cause}. Set `broker.tls`, {OR_INSECURE}"


def _to_discovered(pool: PoolConfig) -> str:
    """Judges the sources whose settings say that they find http:// replicas."""
    if not (pool.api_key and pool.discovery):
        return ""
    urls = [
        source.dns or source.srv or (f"{source.kubernetes.scheme}://pods" if source.kubernetes else "")
        for source in pool.discovery.by_role().values()
    ]
    if all(not url.startswith("http:") or _is_local(url) for url in urls):
        return ""
    return f"its key would cross the network to discovered replicas without TLS. Use https, {OR_INSECURE}"


def _hops(pool: PoolConfig, replica: ReplicaConfig) -> list[str]:
    address = replica.advertised_address
    url = at_address(replica.url, address) if address else replica.url
    proxy = proxy_for(url, replica.proxy or pool.proxy or "")
    return [proxy, replica.url] if proxy else [url]


def _is_local(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    return is_loopback(host) or host == "0.0.0.0"
