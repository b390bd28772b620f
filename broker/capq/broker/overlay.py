"""The pools in effect: the configuration, then discovered replicas, then run-time changes on top.

A change to a discovered replica has no `url`, so it can amend that replica but never bring it back.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping
from typing import Any

from pydantic import ValidationError

from capq.config.pools import NOT_FOR_PROVIDERS, DiscoveringPoolConfig, PoolConfig, ReplicaConfig
from capq.config.schema import Config
from capq.config.sources import merged
from capq.net.addresses import replica_key

Fields = dict[str, Any]


class Overlay:
    """Holds the three layers, and merges them in `pools`."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.pool_changes: dict[str, Fields | None] = {}  # None: removed
        self.replica_changes: dict[str, dict[str, Fields | None]] = {}  # by pool, then by replica key
        self._discovered: dict[str, dict[str, ReplicaConfig]] = {}  # likewise
        self._settled: set[str] = set()  # the pools whose discovery has answered

    def configured(self, name: str) -> PoolConfig:
        """Returns a pool as the configuration has it, or the defaults if it has no such pool."""
        return self.config.pools.get(name) or PoolConfig(**dict(self.config.defaults))

    def pools(self) -> dict[str, PoolConfig]:
        names = dict.fromkeys([*self.config.pools, *self.pool_changes])
        return {name: self._pool(name) for name in names if self.pool_changes.get(name, {}) is not None}

    def draft(self) -> Overlay:
        """Returns a copy to try changes on."""
        draft = copy.copy(self)
        draft.pool_changes = dict(self.pool_changes)
        draft.replica_changes = {pool: dict(changes) for pool, changes in self.replica_changes.items()}
        return draft

    def discovered(self, pool: str) -> dict[str, ReplicaConfig]:
        return self._discovered.get(pool, {})

    def set_discovered(self, pool: str, found: Mapping[str, ReplicaConfig], *, is_settled: bool) -> bool:
        """Replaces a pool's discovered replicas, and says whether anything changed."""
        has_changed = (self.discovered(pool), pool in self._settled) != (found, is_settled)
        self._discovered[pool] = dict(found)
        (self._settled.add if is_settled else self._settled.discard)(pool)
        return has_changed

    def keep_discovered(self, pools: Collection[str]) -> None:
        self._discovered = {pool: found for pool, found in self._discovered.items() if pool in pools}
        self._settled.intersection_update(pools)

    def changed_but_absent(self, pool: str) -> list[str]:
        """Returns the keys of replicas that have run-time changes, but that discovery no longer lists."""
        changes, found = self.replica_changes.get(pool, {}), self.discovered(pool)
        keys = [key for key, fields in changes.items() if key not in found and "url" not in (fields or ())]
        listed = _entries(self._current(pool)) if keys else {}
        return [key for key in keys if key not in listed]

    def forget_change(self, pool: str, key: str) -> None:
        del self.replica_changes[pool][key]

    def set_pool(self, name: str, fields: Fields) -> None:
        """Adds or changes a pool. Raises pydantic's ValidationError, and then changes nothing."""
        earlier = self.pool_changes.get(name, {})
        if earlier is None:  # The pool was removed, so it comes back empty.
            earlier = {"replicas": (), "discovery": None}
        if fields.get("provider") and not (name in self.config.pools or earlier):  # See `provider`.
            fields = PoolConfig().model_dump(include=set(NOT_FOR_PROVIDERS)) | fields
        whole = merged(self.configured(name).model_copy(update=earlier).model_dump(), fields)
        checked = Config.model_validate({"pools": {name: whole}}).pools[name]
        _check_file(checked, self.config.pools.get(name))
        self.pool_changes[name] = earlier | {key: getattr(checked, key) for key in fields}
        if "replicas" in fields:  # The new list undoes additions and removals, but a drain still holds.
            changes, listed = self.replica_changes.get(name, {}), _entries(checked)
            self.replica_changes[name] = {
                key: each
                for key, each in changes.items()
                if (each if key in listed else key in self.discovered(name))
            }

    def remove_pool(self, name: str) -> None:
        self.replica_changes.pop(name, None)
        _remove(self.pool_changes, name, name in self.config.pools)

    def set_replica(self, pool: str, fields: Fields) -> None:
        protocol = self._current(pool).protocol
        (entry,) = PoolConfig.model_validate({"protocol": protocol, "replicas": [fields]}).replicas
        fields = entry.model_dump(exclude_unset=True)
        changes, key = self.replica_changes.setdefault(pool, {}), replica_key(fields["url"])
        earlier = changes.get(key, {})
        if key in self.discovered(pool):
            del fields["url"]
        changes[key] = (earlier if earlier is not None else {"drained": False}) | fields

    def remove_replica(self, pool: str, url: str) -> None:
        key = replica_key(url)
        is_beneath = key in self.discovered(pool) or key in _entries(self._current(pool))
        _remove(self.replica_changes.setdefault(pool, {}), key, is_beneath)

    def _current(self, name: str) -> PoolConfig:
        pool, changes = self.configured(name), self.pool_changes.get(name)
        return pool.model_copy(update=changes) if changes else pool

    def _with_discovered(self, name: str) -> PoolConfig:
        """Adds the discovered replicas to a pool. An entry in its own list wins over a discovered one."""
        pool = self._current(name)
        if pool.discovery is None:
            return pool
        listed = _entries(pool)
        found = (entry for key, entry in sorted(self.discovered(name).items()) if key not in listed)
        kind = PoolConfig if name in self._settled else DiscoveringPoolConfig
        fields: Fields = dict(pool, replicas=(*pool.replicas, *found))
        return kind.model_construct(**fields)

    def _pool(self, name: str) -> PoolConfig:
        base, changes = self._with_discovered(name), self.replica_changes.get(name)
        if not changes:
            return base
        kept = [entry for entry in base.replicas if replica_key(entry.url) not in changes]
        entries = _entries(base)
        changed = [
            entries[key].model_copy(update=fields)
            if key in entries
            else ReplicaConfig.model_construct(**fields)
            for key, fields in changes.items()
            if fields is not None and (key in entries or "url" in fields)
        ]
        place = {key: index for index, key in enumerate(entries)}
        replicas = sorted(kept + changed, key=lambda entry: place.get(replica_key(entry.url), len(place)))
        return base.model_copy(update={"replicas": tuple(replicas)})


def _check_file(pool: PoolConfig, in_file: PoolConfig | None) -> None:
    """Refuses a discovery file set at run time. Its parse errors would let a caller read any local file."""
    allowed = in_file and in_file.discovery and in_file.discovery.file
    if pool.discovery and pool.discovery.file not in (None, allowed):
        cause = ValueError("only the broker's configuration may name a `file`")
        raise ValidationError.from_exception_data(
            "pool", [{"type": "value_error", "loc": ("discovery",), "input": "", "ctx": {"error": cause}}]
        )


def _remove(changes: dict[str, Fields | None], key: str, is_beneath: bool) -> None:
    """Masks an entry that a lower layer has, and forgets one that only a run-time change added."""
    if is_beneath:
        changes[key] = None
    else:
        changes.pop(key, None)


def _entries(pool: PoolConfig) -> dict[str, ReplicaConfig]:
    return {replica_key(entry.url): entry for entry in pool.replicas}
