"""How the keys that were made at run time travel: in shards, so that a change sends only one of them."""

from __future__ import annotations

import msgspec
from xxhash import xxh3_64_intdigest

from capq.protocol.messages import KeyShard

SHARDS = 256


class KeyInfo(msgspec.Struct, array_like=True, gc=False):
    id: str
    tenant: str
    expires_at: int  # In Unix seconds. It is zero if the key never expires.


_unpack = msgspec.msgpack.Decoder(dict[bytes, KeyInfo]).decode


def shard_of(key_hash: bytes) -> int:
    return key_hash[0]


def pack(number: int, keys: dict[bytes, KeyInfo]) -> KeyShard:
    """Makes a shard of keys, which are given by their SHA-256."""
    packed = msgspec.msgpack.encode(dict(sorted(keys.items()))) if keys else b""
    return KeyShard(number, xxh3_64_intdigest(packed) if keys else 0, packed)


def unpack(shard: KeyShard) -> dict[bytes, KeyInfo]:
    return _unpack(shard.packed) if shard.packed else {}
