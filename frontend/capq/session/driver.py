"""Runs a `Session` on the event loop: gives it the time, and carries its messages over a transport."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
from collections.abc import Awaitable, Callable
from random import Random
from time import monotonic
from typing import Final

import anyio

from capq.protocol.enums import Outcome
from capq.protocol.messages import (
    NO_REMARKS,
    NO_USAGE,
    Acquire,
    BrokerMessage,
    FrontendMessage,
    Pin,
    Remarks,
    Usage,
)
from capq.session.leases import OwnLease
from capq.session.machine import OnBrokerLoss, Session

TICK_S: Final = 0.05
FIRST_RETRY_S: Final = 0.05
MAX_RETRY_S: Final = 0.5
GOODBYE_S: Final = 1.0
MAX_CAUSES_LOGGED: Final = 5  # for one absence of the broker, each once

log = logging.getLogger(__name__)

Send = Callable[[list[FrontendMessage]], None]
Receive = Callable[[list[BrokerMessage]], None]
Transport = Callable[[Callable[[Send], Receive]], Awaitable[None]]
"""Carries one stream until it ends. Once connected, it trades its `Send` for our `Receive`."""


class BrokerUnavailable(Exception):
    """Raised by a transport, with the cause in words."""


class TurnedAway(BrokerUnavailable):
    """A broker answered, and will not have us: waiting does not help."""


class SessionDriver:
    """Wraps each call to the session with the clock, and sends what the session then has to say."""

    def __init__(
        self, transport: Transport, on_broker_loss: OnBrokerLoss, *, frontend: bool, zone: str = ""
    ) -> None:
        name = f"{socket.gethostname()}:{os.getpid()}"
        self.session = Session(name, on_broker_loss, Random(), frontend=frontend, zone=zone)
        self.trouble = ""  # why the broker is away, if it is
        self.is_turned_away = False
        self.on_routes: Callable[[], None] = lambda: None
        self._transport = transport
        self._loop = asyncio.get_running_loop()
        self._flush_is_due = False
        self._routes_version = 0
        self._stream = 0
        self._send: Send = lambda _: None
        # Ray makes a driver outside any task, where anyio may fail to find the loop.
        self._stream_scope: anyio.CancelScope | None = None
        self._stream_ended = asyncio.Event()
        self._leaving = False
        self._reported: set[str] = set()

    def acquire(self, acquire: Acquire, listener: Callable[[OwnLease], None], now: float) -> OwnLease:
        self._flush_soon()
        return self.session.acquire(acquire, listener, now)

    def declare(self, acquire: Acquire, replica: str) -> OwnLease:
        self._flush_soon()
        return self.session.declare(acquire, replica, monotonic())

    def first_token(self, lease: OwnLease, now: float) -> None:
        self._flush_soon()
        self.session.first_token(lease, now)

    def release(
        self,
        lease: OwnLease,
        outcome: Outcome = Outcome.UNSPECIFIED,
        usage: Usage = NO_USAGE,
        remarks: Remarks = NO_REMARKS,
    ) -> None:
        self._flush_soon()
        self.session.release(lease, outcome, usage, monotonic(), remarks)

    def release_soon(self, lease: OwnLease, outcome: Outcome, usage: Usage, remarks: Remarks) -> None:
        """Releases after the callbacks that are already scheduled, such as a socket's close."""
        lease.released = True
        self._loop.call_soon(self.release, lease, outcome, usage, remarks)

    def report_usage(self, acquire: Acquire, usage: Usage) -> None:
        self._flush_soon()
        self.session.report_usage(acquire, usage)

    def pin(self, pin: Pin, then: Callable[[], None]) -> None:
        self._flush_soon()
        self.session.pin(pin, then, monotonic())

    async def run(self) -> None:
        """Keeps the session alive until it is cancelled."""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._keep_connected)
            while True:
                await anyio.sleep(TICK_S)
                self.session.tick(monotonic())
                self._flush()

    async def leave(self) -> None:
        """Frees the session's slots and shares now, rather than when it expires."""
        self._leaving = True
        if self.session.stream:
            self.session.goodbye()
            self._flush()
            with anyio.move_on_after(GOODBYE_S, shield=True):
                await self._stream_ended.wait()

    async def _keep_connected(self) -> None:
        retry_s = FIRST_RETRY_S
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
            was_covered = self._stream and self.session.covered_until > monotonic()
            retry_s = FIRST_RETRY_S if was_covered else min(2 * retry_s, MAX_RETRY_S)
            self._stream_ended.set()
            self.session.disconnected(self._stream, monotonic())
            self._stream = 0
            self._report(trouble)
            self._flush()
            await anyio.sleep(retry_s)

    def _open(self, send: Send) -> Receive:
        self._send = send
        stream = self._stream = self.session.connect(monotonic())
        self._flush_soon()

        def receive(messages: list[BrokerMessage]) -> None:
            self.session.receive(stream, messages, monotonic())
            self._notify()
            if self.session.outbox:
                self._flush_soon()

        return receive

    def _flush_soon(self) -> None:
        """Sends all that happens in one iteration of the event loop as one batch."""
        if not self._flush_is_due:
            self._flush_is_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_is_due = False
        session = self.session
        if session.stream != self._stream and self._stream_scope:
            self._stream_scope.cancel()
        elif session.outbox:
            messages, session.outbox = session.outbox, []
            self._send(messages)
        self._notify()

    def _notify(self) -> None:
        session = self.session
        if session.routes.version != self._routes_version:
            self._routes_version = session.routes.version
            _call_guarded(self.on_routes)
        if session.changed:
            leases, session.changed = session.changed, []
            for lease in leases:
                if not lease.released:
                    _call_guarded(lease.listener, lease)
        while session.due:
            _call_guarded(session.due.pop(0))
        if self.trouble and session.in_touch:
            self.trouble, self.is_turned_away = "", False
            self._reported.clear()
            log.info("In touch with the broker")

    def _report(self, trouble: str) -> None:
        if trouble not in self._reported and not self._leaving and len(self._reported) < MAX_CAUSES_LOGGED:
            self._reported.add(trouble)
            sharing = self.session.shares.by_replica is not None
            meanwhile = "New requests start within this worker's share" if sharing else "No request starts"
            state = "refuses us" if self.is_turned_away else "is away"
            log.warning("The broker %s: %s. %s meanwhile", state, trouble, meanwhile)
        self.trouble = trouble


def _call_guarded(listener: Callable[..., None], *arguments: object) -> None:
    """Logs a listener's fault, so that the listeners after it still hear their news."""
    try:
        listener(*arguments)
    except Exception:
        log.exception("A listener of the session failed")
