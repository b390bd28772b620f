"""Keeps the store's blocking calls off the event loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from anyio import CapacityLimiter, to_thread

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class Threads:
    """A few threads for one purpose, so that no flood of other calls can hold up a claim's renewal."""

    def __init__(self, count: int) -> None:
        self._limiter = CapacityLimiter(count)

    async def run(self, call: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        return await to_thread.run_sync(call, *arguments, abandon_on_cancel=True, limiter=self._limiter)
