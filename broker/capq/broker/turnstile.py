"""Spreads work that falls due at once over turns of the event loop, so that beats are answered between."""

from __future__ import annotations

import asyncio


class Turnstile:
    def __init__(self, at_once: int) -> None:
        self._places = asyncio.Semaphore(at_once)

    async def wait(self) -> None:
        async with self._places:
            await asyncio.sleep(0)
