"""Every prompt that the broker remembers, as one radix tree over block hashes.

A node is a run of blocks. It lives while a cache holds it, a lease uses it, or it has children.
A split keeps the node as the lower half, so a reference to the end of a prompt stays good.
"""

from __future__ import annotations

from typing import Final

from librt.strings import read_u32_le

from capq.broker.core.placement.cache.nodes import EMPTY, Fork, Node
from capq.protocol.messages import END_BYTES, HASH_BYTES

NODE_MEMORY: Final = 560  # The bytes of one that has a child, without its hashes.


class PrefixTree:
    """Holds the nodes, and counts their memory."""

    def __init__(self) -> None:
        self.memory = 0
        self._tops: dict[bytes, Node] = {}

    def acquire(self, hashes: bytes, ends: bytes, number: int) -> Node:
        """Finds or makes the node where a prompt of at least one block ends. It stays until `release`.

        `number` counts the requests of the prompt's pool.
        """
        node: Node | None = None
        children, at, length = self._tops, 0, len(hashes)
        while child := children.get(first := hashes[at : at + HASH_BYTES]):
            if hashes[at : at + len(child.hashes)] != child.hashes:
                common = _common_length(child.hashes, hashes, at)
                child = self._split(child, common, _end_at(ends, at + common))
            node, children = child, child.children
            at += len(child.hashes)
            if child.fork:
                child.fork.passed(number)

        size = _end_at(ends, length)
        if node and node.fork:
            node.fork.parted(size)
        elif node and (children or at == length):
            node.fork = Fork(size, number)
        if node is None or at < length:
            start = node.end if node else 0
            if size < start:  # the ends are a client's word
                size = start
            if node and not children:
                children = node.children = {}
            node = children[first] = Node(node, hashes[at:], size - start, size, EMPTY, EMPTY)
            self.memory += NODE_MEMORY + length - at
        node.users += 1
        return node

    def release(self, node: Node) -> None:
        node.users -= 1
        if not node.holder:
            self.prune(node)

    def prune(self, node: Node | None) -> None:
        while node and not (node.holder or node.children or node.users):
            parent = node.parent
            del (parent.children if parent else self._tops)[node.hashes[:HASH_BYTES]]
            self.memory -= NODE_MEMORY + len(node.hashes)
            node = parent

    def clear(self) -> None:
        """Frees every node, for a tree that is dropped whole."""
        nodes, self._tops = list(self._tops.values()), {}
        for node in nodes:
            nodes += node.children.values()
            node.parent, node.children, node.holder, node.earlier_holders = None, EMPTY, None, EMPTY

    def _split(self, node: Node, at: int, end: int) -> Node:
        parent, start = node.parent, node.end - node.size
        end = min(max(start, end), node.end)
        upper = Node(parent, node.hashes[:at], end - start, end, {}, node.earlier_holders.copy(), node.holder)
        node.parent, node.hashes, node.size = upper, node.hashes[at:], node.end - end
        upper.children[node.hashes[:HASH_BYTES]] = node
        (parent.children if parent else self._tops)[upper.hashes[:HASH_BYTES]] = upper
        self.memory += NODE_MEMORY
        return upper


def _end_at(ends: bytes, hashes_length: int) -> int:
    return int(read_u32_le(ends, (hashes_length // HASH_BYTES - 1) * END_BYTES))


def _common_length(run: bytes, hashes: bytes, at: int) -> int:
    """Measures the whole hashes that `run` shares with `hashes[at:]`. The first is known to match."""
    length = min(len(run), len(hashes) - at)
    difference = int.from_bytes(run[:length]) ^ int.from_bytes(hashes[at : at + length])
    return (length * 8 - difference.bit_length()) // (8 * HASH_BYTES) * HASH_BYTES
