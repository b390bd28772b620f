"""Spreads a burst of work over iterations of the event loop, so that heartbeats are still answered."""

from __future__ import annotations

import asyncio

GIVE_WAY_S = 0.005  # Relaying an event, or answering a beat, takes several iterations.


async def give_way() -> None:
    """Lets the loop finish what came during a long step, before the next one."""
    await asyncio.sleep(GIVE_WAY_S)


class Pacer:
    def __init__(self, at_once: int) -> None:
        self._slots = asyncio.Semaphore(at_once)

    async def wait(self) -> None:
        async with self._slots:
            await asyncio.sleep(0)
