"""WEKA's coding-agent sessions (callanjfox/kv-cache-tester), as they are published."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import takewhile
from typing import Annotated

import msgspec

from capq.sim.workload import BLOCK_TOKENS

MAX_PROMPT_TOKENS = 128_000  # WEKA's own tool ends a session here too.

_Count = Annotated[int, msgspec.Meta(ge=0, le=100_000_000)]
_Time = Annotated[float, msgspec.Meta(ge=0, le=1e13)]


class WekaRequest(msgspec.Struct):
    type: str = "n"
    t: _Time = 0.0  # From the session's start.
    input_length: _Count = msgspec.field(name="in", default=0)
    out: _Count = 0
    hash_ids: list[int] = []
    think_time: float | None = None  # Older files have none.


class WekaSession(msgspec.Struct):
    requests: list[WekaRequest]
    block_size: Annotated[int, msgspec.Meta(ge=1)] = 64

    def turns(self) -> Iterator[tuple[float, int, int, list[int]]]:
        """Yields each turn's pause, its two lengths, and its ids for blocks of the simulator's size.

        The requests of sub-agents are left out.
        """
        own = (each for each in self.requests if each.type != "subagent")
        last_at = 0.0
        for request in takewhile(lambda each: each.input_length <= MAX_PROMPT_TOKENS, own):
            think_s = request.t - last_at if request.think_time is None else request.think_time
            last_at = request.t
            yield max(0.0, think_s), request.input_length, request.out, self._blocks(request.hash_ids)

    def _blocks(self, ids: list[int]) -> list[int]:
        size = self.block_size
        starts = range(0, len(ids) * size - BLOCK_TOKENS + 1, BLOCK_TOKENS)
        return [hash(tuple(ids[at // size : (at + BLOCK_TOKENS - 1) // size + 1])) for at in starts]
