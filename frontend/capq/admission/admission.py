"""What the tickets of one worker share."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from capq.apis.http import Request
from capq.apis.parsing import BodyQuery, BodySummary
from capq.config.frontend import FrontendConfig
from capq.protocol.messages import PoolRoute
from capq.session.driver import SessionDriver

StartTask = Callable[[Awaitable[object]], asyncio.Task[object]]
"""Runs work in the background, so that a drain waits for it."""


@dataclass
class Admission:
    """The session, and the work that needs a socket or a process. Its owner provides that work."""

    driver: SessionDriver
    settings: FrontendConfig
    summarize_large: Callable[[list[bytes], BodyQuery], Awaitable[BodySummary]]
    """Does what `parsing.summarize` does for the chunks of a large body, off the event loop."""
    ask_outside_router: Callable[[PoolRoute, Request, bytes], Awaitable[str]]
    """Gives the URL of the replica that the pool's outside router chooses. Raises HttpError."""
    start_task: StartTask
    awaiting_routes: dict[Callable[[], None], None] = field(default_factory=dict)
    """How to resume each request that the routes cannot place yet."""

    def routes_changed(self) -> None:
        waiting, self.awaiting_routes = self.awaiting_routes, {}
        for resume in waiting:
            resume()
