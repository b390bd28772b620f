"""Keeps a stream to the broker open for a session, over a transport, and says why there is none."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from time import monotonic, time

import anyio

from capq.protocol.messages import BrokerMessage, FrontendMessage
from capq.session.machine import Session

TICK_S = 0.05
FIRST_RETRY_S, MAX_RETRY_S = 0.05, 0.5
GOODBYE_S = 1.0
LAST_USAGE_S = 2.0
MAX_CAUSES_LOGGED = 5  # for one absence of the broker, each once

log = logging.getLogger(__name__)

Send = Callable[[list[FrontendMessage]], None]
Receive = Callable[[list[BrokerMessage]], None]
Transport = Callable[[Callable[[Send], Receive]], Awaitable[None]]
"""Carries one stream until it ends. Once connected, it trades its `Send` for our `Receive`."""


class BrokerUnavailable(Exception):
    """Raised by a transport, with the cause in words."""


class TurnedAway(BrokerUnavailable):
    """A broker answered, and will not have us: waiting does not help."""


class Connector:
    """Ticks a session, and opens a new stream whenever the last has ended."""

    def __init__(
        self,
        session: Session,
        transport: Transport,
        opened: Callable[[Send], Receive],
        flush: Callable[[], None],
    ) -> None:
        self.trouble = ""  # why the broker is away, if it is
        self.is_turned_away = False
        self.stream = 0  # The session's number for the stream that is open, if one is.
        self._session, self._transport, self._opened, self._flush = session, transport, opened, flush
        # Ray makes a driver outside any task, where anyio may fail to find the loop.
        self._stream_scope: anyio.CancelScope | None = None
        self._stream_ended = asyncio.Event()
        self._leaving = False
        self._reported: set[str] = set()

    async def run(self) -> None:
        """Keeps the session alive until it is cancelled."""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._keep_connected)
            while True:
                self._session.limits.unix_offset = time() - monotonic()
                await anyio.sleep(TICK_S)
                self._session.tick(monotonic())
                self._flush()

    async def leave(self) -> None:
        """Waits a little for its usage to be stored. Then frees its slots and shares, before it expires."""
        session = self._session
        with anyio.move_on_after(LAST_USAGE_S):
            while session.stream and not session.usage.is_empty:
                session.hurry_usage(monotonic())
                self._flush()
                await anyio.sleep(TICK_S / 5)
        self._leaving = True
        if self._session.stream:
            self._session.goodbye()
            self._flush()
            with anyio.move_on_after(GOODBYE_S, shield=True):
                await self._stream_ended.wait()

    def hang_up(self) -> None:
        """Ends the stream, since the session has given it up."""
        if self._stream_scope:
            self._stream_scope.cancel()

    def note_contact(self) -> None:
        self.trouble, self.is_turned_away = "", False
        self._reported.clear()
        log.info("In touch with the broker")

    async def _keep_connected(self) -> None:
        retry_s, session = FIRST_RETRY_S, self._session
        while not self._leaving:
            trouble, is_turned_away = "it stopped answering", False
            self._stream_ended = asyncio.Event()
            with anyio.CancelScope() as self._stream_scope:
                try:
                    await self._transport(self._open)
                    trouble = "it ended the session"
                except BrokerUnavailable as error:
                    trouble, is_turned_away = str(error), isinstance(error, TurnedAway)
            self.is_turned_away = is_turned_away
            was_covered = self.stream and session.covered_until > monotonic()
            retry_s = FIRST_RETRY_S if was_covered else min(2 * retry_s, MAX_RETRY_S)
            self._stream_ended.set()
            session.disconnected(self.stream, monotonic())
            self.stream = 0
            self._report(trouble)
            self._flush()
            await anyio.sleep(retry_s)

    def _open(self, send: Send) -> Receive:
        self.stream = self._session.connect(monotonic())
        return self._opened(send)

    def _report(self, trouble: str) -> None:
        if trouble not in self._reported and not self._leaving and len(self._reported) < MAX_CAUSES_LOGGED:
            self._reported.add(trouble)
            sharing = self._session.shares.by_replica is not None
            meanwhile = "New requests start within this worker's share" if sharing else "No request starts"
            state = "refuses us" if self.is_turned_away else "is away"
            log.warning("The broker %s: %s. %s meanwhile", state, trouble, meanwhile)
        self.trouble = trouble
