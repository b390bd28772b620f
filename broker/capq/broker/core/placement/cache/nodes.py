"""The records of the prefix tree.

The garbage collector would stop the broker for most of a second to walk a full tree. So these are hidden from
it, and their dicts hold nothing that it follows. Only the tree's `prune` and `clear` can free them.
"""

from __future__ import annotations

from typing import Any

from msgspec import Struct


class Fork(Struct, eq=False, gc=False):
    """The traffic through a node at which prompts part."""

    longest: int  # of the prompts that parted here
    passed_at: int
    starts: int = 0  # how many conversations seem to have started here
    gap: float = 0.0  # one request in this many passes here


class CacheEntry(Struct, eq=False, gc=False):
    """One prompt's stay in one cache."""

    owner: Any  # The rank whose cache it is in.
    tip: Node
    size: int = 0  # Of the nodes that belong to it.
    whole: bool = False  # All of its prompt belongs to it.
    used_at: float = 0.0
    depth: int = 0  # It is 0 in the KV memory.
    running: bool = True
    awaited: bool = False  # The next turn of its conversation is in the queue.


class Node(Struct, eq=False, gc=False):
    parent: Node | None  # None at the top: a walk up needs no root to compare with
    hashes: bytes
    size: int  # in bytes of prompt text, like `end`
    end: int
    children: dict[bytes, Node] = {}
    holders: dict[int, CacheEntry] = {}  # by the key of the cache. A subset of the parent's
    users: int = 0
    fork: Fork | None = None
