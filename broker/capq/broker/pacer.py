"""Spreads work that falls due at once over iterations of the event loop, so that beats are answered between."""

from __future__ import annotations

import asyncio


class Pacer:
    def __init__(self, at_once: int) -> None:
        self._places = asyncio.Semaphore(at_once)

    async def wait(self) -> None:
        async with self._places:
            await asyncio.sleep(0)
