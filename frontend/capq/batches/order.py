"""Chooses the order in which a batch's lines are sent, so that the replicas' caches are of most use."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby, zip_longest

MAX_RUNS = 8

Line = tuple[str, bytes]
"""A line's model, and its prompt's `block_hashes`. They are chained, so equal prefixes sort together."""


def order(lines: Sequence[Line], replicas: int) -> list[int]:
    """Gives the indexes of the lines: model by model, and within a model one run for each replica, in turns.

    A run is a stretch of the lines as sorted by prefix. So about as many prefixes are in use at a time as
    there are replicas, and models that share a device swap once.
    """
    ordered: list[int] = []
    by_prefix = sorted(range(len(lines)), key=lines.__getitem__)
    for _, group in groupby(by_prefix, key=lambda index: lines[index][0]):
        indexes = list(group)
        length = -(-len(indexes) // max(1, min(replicas, MAX_RUNS)))
        runs = [indexes[start : start + length] for start in range(0, len(indexes), length)]
        ordered += [index for turn in zip_longest(*runs) for index in turn if index is not None]
    return ordered
