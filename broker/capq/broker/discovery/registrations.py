"""The replicas that have put themselves in a pool. There is no I/O here.

A replica leaves with no grace time, since its TTL already gave it one and a deregistration is deliberate.
"""

from __future__ import annotations

from capq.broker.discovery.source import DiscoveryError, Found
from capq.config.pools import MAX_REPLICAS, ReplicaConfig
from capq.net.addresses import replica_key

STALL_S = 1.0
GATHER_S = 4.0  # `capq replica register` calls every 3 s, so every replica reaches a new broker in this time.


class Registrations:
    def __init__(self, protocol: str, grace_s: float, now: float) -> None:
        self.protocol = protocol
        self.replicas: Found = {}
        self.is_settled = False
        self.trouble = ""
        self._grace_s = grace_s
        self._started_at = self._reviewed_at = now
        self._expires_at: dict[str, float] = {}

    def add(self, replica: ReplicaConfig, ttl_s: float, now: float) -> bool:
        """Registers or renews a replica, and says whether the list changed. Raises DiscoveryError."""
        key = replica_key(replica.url)
        if key not in self.replicas and len(self.replicas) >= MAX_REPLICAS:
            raise DiscoveryError(f"a pool holds at most {MAX_REPLICAS} replicas")
        has_changed = self.replicas.get(key) != replica
        self.replicas[key], self._expires_at[key] = replica, now + ttl_s
        return has_changed

    def remove(self, url: str) -> None:
        self.replicas.pop(replica_key(url), None)
        self._expires_at.pop(replica_key(url), None)

    def review(self, now: float) -> None:
        if now - self._reviewed_at > STALL_S:  # The broker stalled, so renewals may still be unread.
            self._expires_at = {key: max(at, now + STALL_S) for key, at in self._expires_at.items()}
        self._reviewed_at = now
        for key in [key for key, at in self._expires_at.items() if at <= now]:
            self.remove(key)
        wait_s = min(GATHER_S, self._grace_s) if self.replicas else self._grace_s
        self.is_settled |= now - self._started_at >= wait_s
