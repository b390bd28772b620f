"""What the requests of one worker share while they are admitted."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from capq.admission.catalog import PoolReplica, Told
from capq.admission.issuers import Issuers
from capq.admission.request import ClientRequest
from capq.admission.slotless import SlotlessRequests
from capq.admission.usage_reports import UsageReports
from capq.apis.errors import HttpError, internal_error
from capq.apis.http import Headers, Request
from capq.apis.parsing import BodyQuery, BodySummary
from capq.config.frontend import FrontendConfig
from capq.protocol.messages import PoolRoute
from capq.session.driver import SessionDriver

log = logging.getLogger(__name__)

StartTask = Callable[[Awaitable[object]], asyncio.Task[object]]
"""Runs work in the background, so that a drain waits for it."""


@dataclass
class Admission:
    """The session, and the work that needs a socket or a process. Its owner provides that work."""

    driver: SessionDriver
    settings: FrontendConfig
    summarize_large: Callable[[list[bytes], BodyQuery], Awaitable[BodySummary]]
    """Does what `parsing.summarize` does for the chunks of a large body, off the event loop."""
    ask_outside_router: Callable[[PoolRoute, ClientRequest], Awaitable[tuple[str, Headers]]]
    """Gives the replica that the pool's outside router chooses, and headers for it. Raises HttpError."""
    ask_for_models: Callable[[Request, list[PoolReplica]], Awaitable[Told]]
    """Asks replicas for their lists of models, with the key of a client's request."""
    start_task: StartTask
    issuers: Issuers
    usage_reports: UsageReports
    slotless: SlotlessRequests = field(default_factory=SlotlessRequests)
    awaiting_routes: dict[Callable[[], None], None] = field(default_factory=dict)
    """How to resume each request that the routes cannot place yet."""

    def routes_changed(self) -> None:
        self.issuers.routes_changed()
        waiting, self.awaiting_routes = self.awaiting_routes, {}
        for resume in waiting:
            resume()

    def start_step(
        self, step: Callable[[], Awaitable[None]], fail: Callable[[HttpError], None]
    ) -> asyncio.Task[object]:
        """Runs a slow step of a request. Whatever it raises ends that request, which no timer might."""

        async def run() -> None:
            try:
                await step()
            except HttpError as error:
                fail(error)
            except Exception:
                log.exception("A step of a request failed")
                fail(internal_error())

        return self.start_task(run())
