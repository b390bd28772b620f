"""The roster: the tenants and keys that were added at run time. Of a key, only the hash is stored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sql
from pydantic import ValidationError
from sqlalchemy import Connection

from capq.broker.changes.storage import StoreError
from capq.broker.store import tables
from capq.broker.store.database import upsert
from capq.config.tenants import TenantConfig
from capq.protocol import key_shards
from capq.protocol.key_shards import SHARDS, KeyInfo
from capq.protocol.messages import KeyShard

_tenants, _keys = tables.tenants.c, tables.keys.c
_KEY_FIELDS = [
    _keys[name]
    for name in ("id", "tenant", "label", "created_at", "expires_at", "revoked_at", "last_used_at")
]

Key = dict[str, Any]
"""What may be shown of a key, by the names of `Key` in tenants.proto."""


class RosterNews(NamedTuple):
    """What has changed in the roster since an earlier change, or all of it."""

    change: int
    is_whole: bool
    tenants: dict[str, TenantConfig | None]  # None: removed.
    shards: list[KeyShard]


def news(connection: Connection, known_change: int | None) -> RosterNews:
    change = connection.execute(sql.select(tables.state.c.roster_changes)).scalar_one()
    if change == known_change:
        return RosterNews(change, False, {}, [])
    is_whole = known_change is None or change < known_change  # It may have been restored from a backup.
    since = 0 if is_whole else known_change
    rows = connection.execute(sql.select(_tenants.name, _tenants.settings).where(_tenants.change > since))
    tenants = {name: _settings(name, text) for name, text in rows}
    changed = sql.select(_keys.shard).where(_keys.change > since)
    numbers = range(SHARDS) if is_whole else set(connection.scalars(changed))
    shards: dict[int, dict[bytes, KeyInfo]] = {number: {} for number in numbers}
    live = sql.select(_keys.shard, _keys.hash, _keys.id, _keys.tenant, _keys.expires_at).where(
        _keys.revoked_at == 0
    )
    for number, digest, *info in connection.execute(
        live if is_whole else live.where(_keys.shard.in_(numbers))
    ):
        shards[number][bytes.fromhex(digest)] = KeyInfo(*info)
    return RosterNews(change, is_whole, tenants, [key_shards.pack(*each) for each in shards.items()])


def tenant(connection: Connection, name: str) -> TenantConfig | None:
    return _settings(name, connection.scalar(sql.select(_tenants.settings).where(_tenants.name == name)))


def set_tenant(connection: Connection, name: str, settings: TenantConfig | None) -> None:
    """Sets a tenant, or with None removes it."""
    text = settings and settings.model_dump_json(exclude_defaults=True)
    upsert(connection, tables.tenants, [{"name": name, "settings": text, "change": _next_change(connection)}])


def add_key(connection: Connection, key: Key, digest: str) -> None:
    place = {"hash": digest, "shard": key_shards.shard_of(bytes.fromhex(digest))}
    connection.execute(tables.keys.insert().values(key | place | {"change": _next_change(connection)}))


def has_hash(connection: Connection, digest: str) -> bool:
    return connection.scalar(sql.select(_keys.id).where(_keys.hash == digest)) is not None


def live_keys_in_shard(connection: Connection, digest: str) -> int:
    is_live = _keys.shard == key_shards.shard_of(bytes.fromhex(digest)), _keys.revoked_at == 0
    return connection.execute(sql.select(sql.func.count()).where(*is_live)).scalar_one()


def key(connection: Connection, key_id: str) -> Key | None:
    row = connection.execute(sql.select(*_KEY_FIELDS).where(_keys.id == key_id)).first()
    return row._asdict() if row else None


def change_key(connection: Connection, key_id: str, fields: Key) -> None:
    change = _next_change(connection)
    connection.execute(tables.keys.update().where(_keys.id == key_id).values(**fields, change=change))


def revoke_keys(connection: Connection, tenant_name: str, at: int) -> None:
    own = tables.keys.update().where(_keys.tenant == tenant_name, _keys.revoked_at == 0)
    connection.execute(own.values(revoked_at=at, change=_next_change(connection)))


def keys_after(connection: Connection, key_id: str, tenant_name: str, most: int) -> Sequence[Key]:
    page = sql.select(*_KEY_FIELDS).where(_keys.id > key_id).order_by(_keys.id).limit(most)
    rows = connection.execute(page.where(_keys.tenant == tenant_name) if tenant_name else page)
    return [row._asdict() for row in rows]


def _next_change(connection: Connection) -> int:
    changes = tables.state.c.roster_changes
    connection.execute(tables.state.update().values(roster_changes=changes + 1))
    change: int = connection.execute(sql.select(changes)).scalar_one()
    return change


def _settings(name: str, text: str | None) -> TenantConfig | None:
    try:
        return None if text is None else TenantConfig.model_validate_json(text)
    except ValidationError:
        raise StoreError(
            f"tenant {name!r} is damaged, or has a setting that this capq does not know"
        ) from None
