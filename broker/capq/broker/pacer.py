"""Spreads a burst of work over iterations of the event loop, so that heartbeats are still answered."""

from __future__ import annotations

import asyncio


class Pacer:
    def __init__(self, at_once: int) -> None:
        self._slots = asyncio.Semaphore(at_once)

    async def wait(self) -> None:
        async with self._slots:
            await asyncio.sleep(0)
