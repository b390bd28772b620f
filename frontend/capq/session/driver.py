"""Runs a `Session` on the event loop: gives it the time, sends its messages, and tells its news."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
from collections.abc import Callable
from random import Random
from time import monotonic

from capq.protocol.enums import Outcome
from capq.protocol.messages import (
    NO_REMARKS,
    NO_USAGE,
    Acquire,
    BatchProgress,
    BrokerMessage,
    Pin,
    ProviderLimits,
    Remarks,
    Usage,
    UsageAnswer,
    UsageQuery,
)
from capq.session.connector import Connector, Receive, Send, Transport
from capq.session.leases import OwnLease
from capq.session.machine import OnBrokerLoss, Session

log = logging.getLogger(__name__)


class SessionDriver:
    """Wraps each call to the session with the clock, and sends what the session then has to say."""

    def __init__(
        self, transport: Transport, on_broker_loss: OnBrokerLoss, *, frontend: bool, zone: str = ""
    ) -> None:
        name = f"{socket.gethostname()}:{os.getpid()}"
        self.session = Session(name, on_broker_loss, Random(), frontend=frontend, zone=zone)
        self.connector = Connector(self.session, transport, self._open, self._flush)
        self.on_routes: Callable[[], None] = lambda: None
        self._loop = asyncio.get_running_loop()
        self._flush_is_due = False
        self._routes_version = 0
        self._send: Send = lambda _: None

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
        self.session.report_usage(acquire, usage, monotonic())

    def ask_for_usage(self, query: UsageQuery, then: Callable[[UsageAnswer], None]) -> None:
        self._flush_soon()
        self.session.ask_for_usage(query, then)

    def tell(self, news: ProviderLimits | BatchProgress) -> None:
        self._flush_soon()
        self.session.tell(news)

    def pin(self, pin: Pin, then: Callable[[], None]) -> None:
        self._flush_soon()
        self.session.pin(pin, then, monotonic())

    def _open(self, send: Send) -> Receive:
        self._send, stream = send, self.session.stream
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
        if session.stream != self.connector.stream:
            self.connector.hang_up()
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
        if self.connector.trouble and session.in_touch:
            self.connector.note_contact()


def _call_guarded(listener: Callable[..., None], *arguments: object) -> None:
    """Logs a listener's fault, so that the listeners after it still hear their news."""
    try:
        listener(*arguments)
    except Exception:
        log.exception("A listener of the session failed")
