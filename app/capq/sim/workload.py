"""Requests as users send them: each user sends its turns in order, and waits for every answer."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

BLOCK_TOKENS = 512  # Unless a trace has another size.


@dataclass(frozen=True, slots=True)
class Turn:
    delay_s: float  # After the start, or after this user's previous answer.
    blocks: list[int]  # The prompt's whole blocks. Equal ids mean equal prefixes.
    prompt: int
    output: int
    session: int = 0
    streaming: bool = True
    tenant: str = ""
    model: str = ""
    priority: int = 0


Workload = list[list[Turn]]


def first_requests(workload: Workload, count: int | None) -> Workload:
    """Cuts a workload down to its first users, with at most `count` turns in all."""
    if count is None:
        return workload
    sent = accumulate(map(len, workload), initial=0)
    return [turns[: count - before] for turns, before in zip(workload, sent, strict=False) if before < count]


def chain(ids: Iterable[int], previous: int = 0) -> list[int]:
    """Hashes each id with all before it, so that equal results mean equal prefixes. Each fits in an int64."""
    return [previous := hash((previous, each)) for each in ids]
