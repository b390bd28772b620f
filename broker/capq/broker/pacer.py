"""Spreads a burst of work over iterations of the event loop, so that heartbeats are still answered."""

from __future__ import annotations

import asyncio
from time import monotonic

GIVE_WAY_S = 0.005  # Relaying an event, or answering a beat, takes several iterations.
LONG_STEP_S = 0.03
MOST_TRIES = 4  # A loop that is always busy must still get to the step.


async def give_way() -> None:
    """Goes before a long step. It waits for a short lull, so that no two such steps add up to one stall."""
    for _ in range(MOST_TRIES):
        started_at = monotonic()
        await asyncio.sleep(GIVE_WAY_S)
        if monotonic() - started_at < LONG_STEP_S:
            return


class Pacer:
    def __init__(self, at_once: int) -> None:
        self._slots = asyncio.Semaphore(at_once)

    async def wait(self) -> None:
        async with self._slots:
            await asyncio.sleep(0)
