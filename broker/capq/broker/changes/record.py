"""The stored format of run-time changes. Version 1 is frozen: a change of meaning needs a new version.

Each change has a digest of the configuration's entry that it was laid over. A reload, or a broker whose entry
differs, leaves the change out: what the operator wrote last wins.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection
from typing import Any

import msgspec
from msgspec import Struct
from pydantic import BaseModel

from capq.broker.overlay import Fields, Overlay
from capq.config.document import ConfigError
from capq.config.pools import PoolConfig, ReplicaConfig
from capq.config.schema import Config
from capq.net.addresses import replica_key

VERSION = 1


class Unreadable(Exception):
    """A record cannot be read. The message quotes only its version, since the rest may hold keys."""


class _PoolChange(Struct, forbid_unknown_fields=True):
    name: str
    settings: Fields | None  # None: removed
    over: dict[str, str] | None  # by setting; None: the configuration had no such pool


class _ReplicaChange(Struct, forbid_unknown_fields=True):
    pool: str
    replica: str
    settings: Fields | None  # without `url`, they hold only while discovery lists it
    over: str | None


class _Record(Struct, forbid_unknown_fields=True):
    version: int
    pools: list[_PoolChange]
    replicas: list[_ReplicaChange]


class _AnyVersion(Struct):
    version: int


def encode(overlay: Overlay) -> bytes:
    config, record = overlay.config, _Record(VERSION, [], [])
    for name, fields in overlay.pool_changes.items():
        settings = None if fields is None else _pool_settings(overlay.configured(name), fields)
        record.pools.append(_PoolChange(name, settings, _pool_digests(config, name, fields)))
    for pool, changes in overlay.replica_changes.items():
        digests = _replica_digests(config, pool, changes)
        record.replicas += [_ReplicaChange(pool, key, new, digests.get(key)) for key, new in changes.items()]
    return msgspec.json.encode(record)


def restore(data: bytes, overlay: Overlay) -> list[str]:
    """Replaces the overlay's changes, and names those left out. Raises Unreadable, perhaps half way."""
    overlay.pool_changes, overlay.replica_changes = {}, {}
    if not data:
        return []
    try:
        if (version := msgspec.json.decode(data, type=_AnyVersion).version) != VERSION:
            raise Unreadable(f"they are in format {version}, and this capq knows only format {VERSION}")
        record = msgspec.json.decode(data, type=_Record)
        return _restore_pools(record, overlay) + _restore_replicas(record, overlay)
    except (msgspec.MsgspecError, ValueError, RecursionError):
        raise Unreadable("they are damaged, or hold a setting that this capq does not know") from None


def rebase(overlay: Overlay, config: Config) -> None:
    """Lays the overlay's changes over a new configuration. Raises ConfigError, and then changes nothing."""
    data, draft = encode(overlay), overlay.draft()
    draft.config = config
    try:
        restore(data, draft)
    except Unreadable:
        cause = "a change that was made at run time does not fit the new settings of its pool"
        raise ConfigError(cause) from None
    overlay.config = config
    overlay.pool_changes, overlay.replica_changes = draft.pool_changes, draft.replica_changes


def _restore_pools(record: _Record, overlay: Overlay) -> list[str]:
    left_out = []
    for change in record.pools:
        name, settings, was = change.name, change.settings, change.over
        now = _pool_digests(overlay.config, name, settings)
        if settings and was is not None and now is not None:
            edited = [key for key in settings if was.get(key) != now.get(key)]
            left_out += [f"`{key}` of pool {name!r}" for key in edited]
            overlay.set_pool(name, {key: value for key, value in settings.items() if key not in edited})
        elif was != now:
            left_out.append(f"pool {name!r}")
        elif settings is None:
            overlay.remove_pool(name)
        else:
            overlay.set_pool(name, settings)
    return left_out


def _restore_replicas(record: _Record, overlay: Overlay) -> list[str]:
    left_out, pools = [], overlay.pools()
    keys = {change.replica for change in record.replicas}
    digests = {pool: _replica_digests(overlay.config, pool, keys) for pool in pools}
    for change in record.replicas:
        pool, key, settings = change.pool, change.replica, change.settings
        if pool not in pools or change.over != digests[pool].get(key):
            left_out.append(f"replica {key} of pool {pool!r}")
            continue
        if settings is not None:
            settings = ReplicaConfig.model_validate({"url": key} | settings).model_dump(include=set(settings))
        overlay.replica_changes.setdefault(pool, {})[key] = settings
    return left_out


def _pool_settings(base: PoolConfig, fields: Fields) -> Fields:
    """Gives only what was changed, also inside a section, so that the rest follows the defaults."""
    return {key: _difference(getattr(base, key), value) for key, value in fields.items()}


def _difference(old: Any, new: Any) -> Any:
    if isinstance(new, tuple):
        return [_difference(None, each) for each in new]
    if not isinstance(new, BaseModel):
        return new
    if not isinstance(old, BaseModel):
        return new.model_dump(mode="json", exclude_defaults=True)
    return {key: _difference(getattr(old, key), value) for key, value in new if value != getattr(old, key)}


def _pool_digests(config: Config, name: str, fields: Fields | None) -> dict[str, str] | None:
    """Digests the named settings, or all. Defaults are left out, so that an upgrade changes no digest."""
    if (pool := config.pools.get(name)) is None:
        return None
    written = pool.model_dump(mode="json", exclude_unset=True, include=set(fields) if fields else None)
    return {key: _digest(value) for key, value in written.items()}


def _replica_digests(config: Config, name: str, keys: Collection[str]) -> dict[str, str]:
    entries = config.pools[name].replicas if keys and name in config.pools else ()
    return {
        key: _digest(entry.model_dump(mode="json", exclude_unset=True))
        for entry in entries
        if (key := replica_key(entry.url)) in keys
    }


def _digest(value: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:12]
