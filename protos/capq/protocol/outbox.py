"""The one writer of a gRPC stream. Overlapping writes would end the call."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic

from capq.protocol.codec import Codec, M

# A write costs both processes as much as several requests do. At thousands of requests a second, a pause
# after each saved a tenth of all CPU. At the rates of real engines batches are small, and nothing waits.
BUSY_MESSAGES = 12
BUSY_PAUSE_S = 0.001


class Outbox(Generic[M]):
    """What is put during a write goes out as the next batch.

    The session's timer bounds it: a peer that does not read loses its stream.
    """

    def __init__(self, codec: Codec[M]) -> None:
        self._codec = codec
        self._messages: list[M] = []
        self._ready = asyncio.Event()

    def put(self, messages: list[M]) -> None:
        self._messages += messages
        self._ready.set()

    async def drain_into(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        while True:
            await self._ready.wait()
            self._ready.clear()
            messages, self._messages = self._messages, []
            for batch in self._codec.encode(messages):
                await write(batch)
            if len(messages) >= BUSY_MESSAGES:
                await asyncio.sleep(BUSY_PAUSE_S)
