"""Finds the replicas of pools."""

from __future__ import annotations

from collections.abc import Callable

import anyio

from capq.broker.core.fleet import Fleet
from capq.broker.overlay import Overlay


class Discovery:
    def __init__(self, overlay: Overlay, fleet: Fleet, apply_overlay: Callable[[], object]) -> None:
        pass

    async def run(self) -> None:
        await anyio.sleep_forever()

    def follow_pools(self) -> None:
        """Called when the pools' settings have changed."""
