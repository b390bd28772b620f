"""Run-time changes to pools, laid over the configuration.

They live in memory, so a restart drops them. A reload drops only those whose own entry changed in
the file: what the operator wrote last wins.
"""

from __future__ import annotations

from typing import Any

from capq.config.pools import PoolConfig, ReplicaConfig
from capq.config.schema import Config
from capq.config.sources import merged
from capq.config.tenants import TenantConfig
from capq.protocol.addresses import replica_key

Fields = dict[str, Any]


class Overlay:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.pool_changes: dict[str, Fields | None] = {}  # None: removed
        self.replica_changes: dict[str, dict[str, Fields | None]] = {}  # by pool, then by replica key

    @property
    def tenants(self) -> dict[str, TenantConfig]:
        return self._config.tenants

    def pools(self) -> dict[str, PoolConfig]:
        names = dict.fromkeys([*self._config.pools, *self.pool_changes])
        return {name: self._pool(name) for name in names if self.pool_changes.get(name, {}) is not None}

    def set_pool(self, name: str, fields: Fields) -> None:
        """Raises pydantic's ValidationError, and then changes nothing."""
        earlier = self.pool_changes.get(name, {})
        if earlier is None:  # it was removed, so it comes back empty
            earlier = {"replicas": ()}
        whole = merged(self._base(name, earlier).model_dump(), fields)
        checked = Config.model_validate({"pools": {name: whole}}).pools[name]
        self.pool_changes[name] = earlier | {key: getattr(checked, key) for key in fields}
        if "replicas" in fields:  # its own list now says which exist; a drain still holds
            changes, listed = self.replica_changes.get(name, {}), _entries(checked)
            self.replica_changes[name] = {
                key: each for key, each in changes.items() if each and key in listed
            }

    def remove_pool(self, name: str) -> None:
        self.replica_changes.pop(name, None)
        _remove(self.pool_changes, name, name in self._config.pools)

    def set_replica(self, pool: str, fields: Fields) -> None:
        protocol = self._base(pool, self.pool_changes.get(pool)).protocol
        (entry,) = PoolConfig.model_validate({"protocol": protocol, "replicas": [fields]}).replicas
        fields = entry.model_dump(exclude_unset=True)
        changes, key = self.replica_changes.setdefault(pool, {}), replica_key(fields["url"])
        earlier = changes.get(key, {})
        changes[key] = (earlier if earlier is not None else {"drained": False}) | fields

    def remove_replica(self, pool: str, url: str) -> None:
        key = replica_key(url)
        _remove(
            self.replica_changes.setdefault(pool, {}),
            key,
            key in _entries(self._base(pool, self.pool_changes.get(pool))),
        )

    def rebase(self, config: Config) -> None:
        old, self._config = self._config, config
        for name, fields in list(self.pool_changes.items()):
            was, now = old.pools.get(name), config.pools.get(name)
            if fields and was and now:
                self.pool_changes[name] = {
                    k: v for k, v in fields.items() if getattr(was, k) == getattr(now, k)
                }
            elif was != now:
                del self.pool_changes[name]
        for name, changes in list(self.replica_changes.items()):
            before, after = _entries(old.pools.get(name)), _entries(config.pools.get(name))
            self.replica_changes[name] = {
                key: each for key, each in changes.items() if before.get(key) == after.get(key)
            }
            if name not in config.pools and name not in self.pool_changes:
                del self.replica_changes[name]

    def _base(self, name: str, fields: Fields | None) -> PoolConfig:
        in_file = self._config.pools.get(name) or PoolConfig(**dict(self._config.defaults))
        return in_file.model_copy(update=fields)

    def _pool(self, name: str) -> PoolConfig:
        base = self._base(name, self.pool_changes.get(name))
        changes = self.replica_changes.get(name, {})
        kept = [entry for entry in base.replicas if replica_key(entry.url) not in changes]
        entries = _entries(base) if changes else {}
        changed = [
            entries[key].model_copy(update=fields)
            if key in entries
            else ReplicaConfig.model_construct(**fields)
            for key, fields in changes.items()
            if fields is not None
        ]
        place = {key: index for index, key in enumerate(entries)}
        replicas = sorted(kept + changed, key=lambda entry: place.get(replica_key(entry.url), len(place)))
        return base.model_copy(update={"replicas": tuple(replicas)})


def _remove(changes: dict[str, Fields | None], key: str, is_in_file: bool) -> None:
    if is_in_file:
        changes[key] = None
    else:
        changes.pop(key, None)


def _entries(pool: PoolConfig | None) -> dict[str, ReplicaConfig]:
    return {replica_key(entry.url): entry for entry in pool.replicas} if pool else {}
