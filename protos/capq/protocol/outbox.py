"""The one writer of a gRPC stream. Overlapping writes would end the call."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic

from capq.protocol.codec import Codec, M

LARGE_BATCH, BUSY_GAP_S = 8, 0.002  # A batch costs both ends as much as eight of its messages do.


class Outbox(Generic[M]):
    """The messages to send. What is put during a write, or in the gap after it, is the next batch.

    The session's timer bounds it: a peer that does not read loses its stream.
    """

    def __init__(self, codec: Codec[M], *, packs: bool = True, gathers: bool = False) -> None:
        """If it `gathers`, it leaves a gap after a large batch, so a busy sender's batches stay large."""
        self._gathers = gathers
        self.gap_s = 0.0  # The broker chooses it. It is zero unless the broker is busy.
        self._codec, self._packs = codec, packs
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
            for batch in self._codec.encode(messages, packs=self._packs):
                await write(batch)
            is_busy = self._gathers and len(messages) >= LARGE_BATCH
            if gap_s := max(self.gap_s, BUSY_GAP_S if is_busy else 0.0):
                await asyncio.sleep(gap_s)
