"""A frontend's copy of the hashes of all keys: those of the configuration, and those made at run time."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Final

from capq.protocol import key_shards
from capq.protocol.key_shards import KeyInfo
from capq.protocol.messages import KeyShard, TenantInfo

ID_DIGITS: Final = 4  # More of a hash would let readers of reports test their guesses at a weak key.


class KeyTable:
    def __init__(self) -> None:
        self.digests: dict[int, int] = {}  # Of the shards that have keys.
        self._configured: dict[bytes, KeyInfo] = {}
        self._packed: dict[int, KeyShard] = {}  # A shard is unpacked at its first use, so no stream stalls.
        self._unpacked: dict[int, dict[bytes, KeyInfo]] = {}
        self._latest: dict[int, bytes] = {}  # Each shard as it came, which is quick to search for an id.

    def set_configured(self, tenants: Iterable[TenantInfo]) -> None:
        self._configured = {
            bytes.fromhex(digest): KeyInfo(f"config_{digest[:ID_DIGITS]}", tenant.name, 0)
            for tenant in tenants
            for digest in tenant.key_hashes
        }

    def set_shard(self, shard: KeyShard) -> None:
        self._packed[shard.number] = shard
        self._latest[shard.number] = shard.packed
        self.digests[shard.number] = shard.digest

    def was_revoked(self, key_id: str, tenant: str) -> bool:
        """Says whether a key that was once found is gone. It takes too long to ask for each request."""
        if key_id.startswith("config_"):
            return KeyInfo(key_id, tenant, 0) not in self._configured.values()
        wanted = key_id.encode()
        return key_id.startswith("key_") and not any(wanted in each for each in self._latest.values())

    def find(self, digest: bytes) -> KeyInfo | None:
        """Looks a key up by its SHA-256, which takes no time that depends on how much of the key is right."""
        if key := self._configured.get(digest):
            return key
        number = key_shards.shard_of(digest)
        if self._packed and (shard := self._packed.pop(number, None)):
            self._unpacked[number] = key_shards.unpack(shard)
        keys = self._unpacked.get(number)
        return keys.get(digest) if keys else None
