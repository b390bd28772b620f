"""Spreads a burst of work over iterations of the event loop, so that heartbeats are still answered."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from time import monotonic
from typing import TypeVar

GIVE_WAY_S = 0.005  # Relaying an event, or answering a beat, takes several iterations.
LONG_STEP_S = 0.03
MAX_TRIES = 4  # A loop that is always busy must still get to the step.

T = TypeVar("T")


async def give_way() -> None:
    """Waits for a lull in the loop. Call it before a long step, so that two never add up to one stall."""
    for _ in range(MAX_TRIES):
        started_at = monotonic()
        await asyncio.sleep(GIVE_WAY_S)
        if monotonic() - started_at < LONG_STEP_S:
            return


async def in_turns(steps: Iterator[T | None]) -> T:
    """Takes short steps until one gives a result, and gives way whenever they have added up to a long one."""
    turn_ends_at = monotonic() + LONG_STEP_S
    while (result := next(steps)) is None:
        if monotonic() > turn_ends_at:
            await give_way()
            turn_ends_at = monotonic() + LONG_STEP_S
    return result


class Pacer:
    """Lets at most `at_once` of its waiters go on in each iteration of the loop."""

    def __init__(self, at_once: int) -> None:
        self._slots = asyncio.Semaphore(at_once)

    async def wait(self) -> None:
        async with self._slots:
            await asyncio.sleep(0)
