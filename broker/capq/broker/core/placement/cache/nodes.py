"""The records of the prefix tree.

The garbage collector would stop the broker for most of a second to walk a full tree. So the compiled form
hides these from it, and their dicts hold nothing that it follows. Only `prune` and `clear` can free them.
"""

from __future__ import annotations

from typing import Any, Final

from mypy_extensions import mypyc_attr

GAPS_AVERAGED: Final = 8


@mypyc_attr(acyclic=True)
class Fork:
    """The traffic through a node at which prompts part."""

    def __init__(self, longest: int, passed_at: int) -> None:
        self.longest = longest  # of the prompts that parted here
        self.passed_at = passed_at
        self.starts = 0  # how many conversations seem to have started here
        self.gap = 0.0  # one request in this many passes here

    def passed(self, number: int) -> None:
        gap, self.passed_at = abs(number - self.passed_at), number  # Two pools may share a prompt.
        self.gap += (gap - self.gap) / GAPS_AVERAGED if self.gap else gap

    def parted(self, size: int) -> None:
        """Counts a prompt that parts here. One that is the longest yet is the same conversation, grown."""
        if size > self.longest:
            self.longest = size
        else:
            self.starts += 1


@mypyc_attr(acyclic=True)
class CacheEntry:
    """One prompt's stay in one cache."""

    def __init__(self, owner: Any, tip: Node) -> None:
        self.owner = owner  # The rank whose cache it is in.
        self.tip = tip
        self.size = 0  # Of the nodes that belong to it.
        self.whole = False  # All of its prompt belongs to it.
        self.used_at = 0.0
        self.depth = 0  # It is 0 in the KV memory.
        self.running = True
        self.awaited = False  # The next turn of its conversation is in the queue.


@mypyc_attr(acyclic=True)
class Node:
    def __init__(self, parent: Node | None, hashes: bytes, size: int, end: int) -> None:
        self.parent = parent  # None at the top: a walk up needs no root to compare with
        self.hashes = hashes
        self.size = size  # in bytes of prompt text, like `end`
        self.end = end
        self.children: dict[bytes, Node] = {}
        self.holders: dict[int, CacheEntry] = {}  # by the key of the cache. A subset of the parent's
        self.users = 0
        self.fork: Fork | None = None
