"""Run-time changes to pools, laid over the configuration.

They live in memory, so a restart drops them. A reload drops only those whose own entry changed in
the file: what the operator wrote last wins.
"""

from __future__ import annotations

from typing import Any

from capq.config.schema import Config, PoolConfig, ReplicaConfig
from capq.protocol.addresses import replica_key

Fields = dict[str, Any]


class Overlay:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._pools: dict[str, Fields | None] = {}  # None: removed
        self._replicas: dict[str, dict[str, Fields | None]] = {}  # by pool, then by replica key

    def pools(self) -> dict[str, PoolConfig]:
        names = dict.fromkeys([*self._config.pools, *self._pools])
        return {name: self._pool(name) for name in names if self._pools.get(name, {}) is not None}

    def set_pool(self, name: str, fields: Fields) -> None:
        """Raises pydantic's ValidationError, and then changes nothing."""
        Config.model_validate({"pools": {name: fields}})
        if self._pools.get(name, {}) is None:  # it was removed, so it comes back empty
            self._replicas[name] = dict.fromkeys(_entries(self._config, name))
        self._pools[name] = (self._pools.get(name) or {}) | _checked(PoolConfig, fields)

    def remove_pool(self, name: str) -> None:
        self._replicas.pop(name, None)
        _remove(self._pools, name, name in self._config.pools)

    def set_replica(self, pool: str, fields: Fields) -> None:
        fields = _checked(ReplicaConfig, fields)
        changes, key = self._replicas.setdefault(pool, {}), replica_key(fields["url"])
        earlier = changes.get(key, {})
        changes[key] = (earlier if earlier is not None else {"drained": False}) | fields

    def remove_replica(self, pool: str, url: str) -> None:
        key = replica_key(url)
        _remove(self._replicas.setdefault(pool, {}), key, key in _entries(self._config, pool))

    def rebase(self, config: Config) -> None:
        old, self._config = self._config, config
        for name in list(self._pools):
            if _own_settings(old, name) != _own_settings(config, name):
                del self._pools[name]
        for name, changes in list(self._replicas.items()):
            before, after = _entries(old, name), _entries(config, name)
            self._replicas[name] = {
                key: each for key, each in changes.items() if before.get(key) == after.get(key)
            }
            if name not in config.pools and name not in self._pools:
                del self._replicas[name]

    def _pool(self, name: str) -> PoolConfig:
        base = self._config.pools.get(name) or PoolConfig(**dict(self._config.defaults))
        changes = self._replicas.get(name, {})
        kept = [entry for entry in base.replicas if replica_key(entry.url) not in changes]
        entries = _entries(self._config, name) if changes else {}
        changed = [
            entries[key].model_copy(update=fields)
            if key in entries
            else ReplicaConfig.model_construct(**fields)
            for key, fields in changes.items()
            if fields is not None
        ]
        place = {key: index for index, key in enumerate(entries)}
        replicas = sorted(kept + changed, key=lambda entry: place.get(replica_key(entry.url), len(place)))
        return base.model_copy(update=(self._pools.get(name) or {}) | {"replicas": tuple(replicas)})


def _checked(section: type[PoolConfig | ReplicaConfig], fields: Fields) -> Fields:
    return section.model_validate(fields).model_dump(exclude_unset=True)


def _remove(changes: dict[str, Fields | None], key: str, is_in_file: bool) -> None:
    if is_in_file:
        changes[key] = None
    else:
        changes.pop(key, None)


def _entries(config: Config, pool: str) -> dict[str, ReplicaConfig]:
    replicas = config.pools[pool].replicas if pool in config.pools else ()
    return {replica_key(entry.url): entry for entry in replicas}


def _own_settings(config: Config, pool: str) -> tuple[object, ...] | None:
    """Those that can be changed at run time."""
    settings = config.pools.get(pool)
    return (settings.capacity, settings.route_prefix, settings.drained) if settings else None
