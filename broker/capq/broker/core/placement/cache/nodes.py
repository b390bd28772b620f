"""The records of the prefix tree.

The garbage collector would stop the broker for most of a second to walk a full tree. So these are hidden
from it, and their dicts hold nothing that it follows. Only `prune` and `clear` can free them.

They are not compiled, since mypyc's `acyclic` classes corrupt memory when a long chain of them is freed.
"""

from __future__ import annotations

import math
from typing import Any, Final

from msgspec import Struct

GAPS_AVERAGED: Final = 8
NOT_RESIDENT: Final = math.inf
EMPTY: Final[dict[Any, Any]] = {}  # Nodes share it, since most never get a child or a second holder.


class Fork(Struct, eq=False, gc=False):
    """The traffic through a node at which prompts part."""

    longest: int  # of the prompts that parted here
    passed_at: int
    starts: int = 0  # how many conversations seem to have started here
    gap: float = 0.0  # one request in this many passes here

    def passed(self, number: int) -> None:
        gap, self.passed_at = abs(number - self.passed_at), number  # Two pools may share a prompt.
        self.gap += (gap - self.gap) / GAPS_AVERAGED if self.gap else gap

    def parted(self, size: int) -> None:
        """Counts a prompt that parts here. One that is the longest yet is the same conversation, grown."""
        if size > self.longest:
            self.longest = size
        else:
            self.starts += 1


class CacheEntry(Struct, eq=False, gc=False):
    """One prompt's stay in one cache."""

    owner: Any  # The rank whose cache it is in.
    key: int  # That of the cache.
    tip: Node
    size: int = 0  # Of the nodes that belong to it.
    whole: bool = False  # All of its prompt belongs to it.
    used_at: float = 0.0
    depth: int = 0  # It is 0 in the KV memory.
    running: bool = True
    awaited: bool = False  # The next turn of its conversation is in the queue.
    is_return: bool = False  # It is not its conversation's first turn.
    pause_s: float = 0.0  # How long its conversation has lately paused between turns.
    priority: int = 0
    resident_since: float = 0.0  # When its conversation got its place in the caches, unless it has lost that.
    older: CacheEntry | None = None  # lru.py keeps these two.
    newer: CacheEntry | None = None


class Node(Struct, eq=False, gc=False):
    """A run of blocks. Its dicts start as `EMPTY`, so whoever adds to an empty one must make a new one."""

    parent: Node | None  # None at the top, so that a walk up needs no root to compare with.
    hashes: bytes
    size: int  # In bytes of prompt text, like `end`.
    end: int
    children: dict[bytes, Node]
    # holders.py keeps these two. A cache that holds a node holds its parent too.
    earlier_holders: dict[int, CacheEntry]
    holder: CacheEntry | None = None
    users: int = 0
    fork: Fork | None = None
