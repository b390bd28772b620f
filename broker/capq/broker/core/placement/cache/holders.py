"""The entries that hold a node, at most one for each cache, in the order in which they last used it.

Most nodes have one holder, and a dict for it would take more memory than the node. So the latest holder has
a field of its own.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

from capq.broker.core.placement.cache.nodes import CacheEntry, Node


def count(node: Node) -> int:
    return 0 if node.holder is None else 1 + len(node.earlier_holders)


def find(node: Node, key: int) -> CacheEntry | None:
    """Gives the holder in the cache that has this key."""
    latest = node.holder
    return latest if latest is None or latest.key == key else node.earlier_holders.get(key)


def oldest_first(node: Node) -> Iterator[CacheEntry]:
    return chain(node.earlier_holders.values(), [node.holder] if node.holder else [])


def latest_first(node: Node) -> Iterator[CacheEntry]:
    return chain([node.holder] if node.holder else [], reversed(node.earlier_holders.values()))


def put(node: Node, entry: CacheEntry) -> CacheEntry | None:
    """Makes an entry the latest holder, and gives the one of its cache that it replaces."""
    latest, node.holder = node.holder, entry
    if latest is None or latest.key == entry.key:
        return latest
    earlier = node.earlier_holders = node.earlier_holders or {}
    earlier[latest.key] = latest
    return earlier.pop(entry.key, None)


def remove(node: Node, entry: CacheEntry) -> None:
    """Removes an entry that holds the node."""
    if node.holder is not entry:
        del node.earlier_holders[entry.key]
    else:
        node.holder = node.earlier_holders.popitem()[1] if node.earlier_holders else None
