"""The broker's side of sessions. docs/guarantees.md has their rules, and the promise that those keep."""

from __future__ import annotations

import math
from typing import Final

from capq.broker.core.arrivals import Arrivals
from capq.broker.core.dispatcher import Dispatcher
from capq.broker.core.fleet.registry import Fleet
from capq.broker.core.fleet.stall import SILENCE_BREAKS_S
from capq.broker.core.ledger import Link, OutgoingMessages, SessionRecord
from capq.broker.core.notices import Notices
from capq.broker.core.shares import ShareAllocator
from capq.broker.core.tenants.usage import UsageBook
from capq.broker.core.versions import ProtocolNeed, why_refused
from capq.config.broker import SessionTimers
from capq.protocol.enums import Outcome
from capq.protocol.messages import (
    MAX_NAME_LENGTH,
    Ack,
    Acquire,
    Beat,
    Hello,
    Release,
    Running,
)

RECALLS_PER_BEAT: Final = 2048  # Over all sessions, so that a restart's recalls never stall the loop.
LEASES_EXPIRED_AT_ONCE: Final = 1000  # Or a few more, since a session ends whole.
MAX_HELLO_PARTS: Final = 10_000


class Sessions:
    """Opens, renews and ends sessions, and tells them of the fleet. A unary lease is a session of one."""

    def __init__(
        self,
        name: str,
        timers: SessionTimers,
        fleet: Fleet,
        book: UsageBook,
        arrivals: Arrivals,
        dispatcher: Dispatcher,
        outgoing: OutgoingMessages,
    ) -> None:
        self.broker_name = name  # Frontends retell their prompts to a broker with a new name.
        self.streaming: dict[str, SessionRecord] = {}
        self.unary: dict[str, SessionRecord] = {}
        self.has_had_frontend = False
        self.shares = ShareAllocator(outgoing)
        self.notices = Notices(self.streaming, fleet, book, self.shares, outgoing)
        self._book = book
        self._timers = timers
        self._fleet = fleet
        self._arrivals = arrivals
        self._dispatcher = dispatcher
        self._outgoing = outgoing
        self._need = ProtocolNeed()

    def all(self) -> list[SessionRecord]:
        return [*self.streaming.values(), *self.unary.values()]

    def hello_part(self, link: Link, part: Hello, now: float) -> None:
        link.hello_parts.append(part)
        if len(link.hello_parts) > MAX_HELLO_PARTS:
            self._outgoing.close(link)
        elif not part.more:
            parts, link.hello_parts = link.hello_parts, []
            self.hello(link, parts, now)

    def hello(self, link: Link, parts: list[Hello], now: float) -> None:
        """Opens a stream, and replaces all that is known of its session with what the parts declare."""
        hello = parts[0]
        link.peer = hello.name[:MAX_NAME_LENGTH]
        link.refusal = why_refused(hello.protocol, self._need, is_frontend=hello.frontend)
        if link.refusal:
            self._outgoing.close(link)
            return
        session = self.streaming.setdefault(hello.session, SessionRecord(hello.session, now, generation=-1))
        if hello.generation <= session.generation:
            self._outgoing.close(link)
            return
        if session.link:
            self._outgoing.close(session.link)
        link.session, session.link = session, link
        session.generation, session.name, session.is_compiled = (
            hello.generation,
            hello.name,
            hello.is_compiled,
        )
        session.zone, session.is_frontend, session.protocol = hello.zone, hello.frontend, hello.protocol
        self.has_had_frontend |= hello.frontend

        self.beat(session, Beat(), now)
        for url, slots in hello.learned_slots.items():
            if replica := self._fleet.find(url):
                self._fleet.evidence.recall_slots(replica, slots, now)
        self.notices.greet(session, hello, now, has_recovered=self._dispatcher.granting)
        if hello.wants_shares:
            self.shares.join(session, hello.shares)

        running = {each.acquire.lease: each for part in parts for each in part.running}
        for lease in [lease for number, lease in session.leases.items() if number not in running]:
            self._dispatcher.end(lease, now)
        for each in running.values():
            self._arrivals.declare(session, each, now)
        for part in parts:
            for acquire in part.waiting:
                self._arrivals.acquire(session, acquire, now, is_new=False)

    def require(self, need: ProtocolNeed, now: float) -> None:
        """Closes the streams of frontends that are too old. Their slots stay taken until they expire."""
        self._need = need
        for session in self.streaming.values():
            if link := session.link:
                link.refusal = why_refused(session.protocol, need, is_frontend=session.is_frontend)
                if link.refusal:
                    self.disconnect(link, now)

    def beat(self, session: SessionRecord, beat: Beat, now: float) -> None:
        session.expires_at, session.last_beat = now + self._timers.timeout + self._timers.margin, beat.number
        for url in beat.active_replicas:
            if replica := self._fleet.find(url):
                replica.health.progress_at = now
        for number in beat.silent_leases:
            if (lease := session.leases.get(number)) and lease.replica and lease in lease.replica.leases:
                work = lease.replica.leases[lease]
                if now - work.silent_at > SILENCE_BREAKS_S:
                    work.silent_since = now
                work.silent_at = now
        self._acknowledge(session)

    def disconnect(self, link: Link, now: float) -> None:
        """Drops the waiters of a broken stream. It frees no slot, since requests may still run."""
        if session := link.session:
            for lease in [lease for lease in session.leases.values() if not lease.replica]:
                self._dispatcher.end(lease, now)
        self._outgoing.close(link)

    def end(self, session: SessionRecord, now: float) -> None:
        (self.unary if self.unary.get(session.id) is session else self.streaming).pop(session.id)
        if session.link:
            self._outgoing.close(session.link)
        for lease in list(session.leases.values()):
            self._dispatcher.end(lease, now)
        self.shares.leave(session)

    def expire_some(self, now: float) -> bool:
        """Ends sessions whose time is up, and says whether that was all of them."""
        ended = 0
        for session in [each for each in self.all() if each.expires_at <= now]:
            if ended >= LEASES_EXPIRED_AT_ONCE:
                return False
            ended += len(session.leases)
            self.end(session, now)
        return True

    def announce_recovery(self) -> None:
        for session in self.streaming.values():
            self._acknowledge(session)
        self.notices.tell_recovery()

    def _acknowledge(self, session: SessionRecord) -> None:
        timers, recall = self._timers, RECALLS_PER_BEAT // len(self.streaming) + 1
        recovering = not self._dispatcher.granting
        ack = Ack(session.last_beat, self.broker_name, recovering, timers.timeout, timers.beat, recall)
        ack.stored_serial = self._book.stored_serial(session.id)
        self._outgoing.send(session, ack)

    # Unary leases.

    def open_lease(self, link: Link, lease_id: str, acquire: Acquire, now: float) -> None:
        link.session = self.unary[lease_id] = SessionRecord(lease_id, math.inf, link=link)
        self._arrivals.acquire(link.session, acquire, now)

    def renew_lease(self, lease_id: str, replica_url: str, ttl_s: float, now: float) -> bool:
        session = self.unary.get(lease_id)
        if session is None or not any(lease.replica for lease in session.leases.values()):
            if (replica := self._fleet.find(replica_url)) is None:
                return False
            session = self.unary.setdefault(lease_id, SessionRecord(lease_id, now))
            acquire = Acquire(pool=replica.pools[0].name if replica.pools else "", request_id=lease_id)
            self._arrivals.declare(session, Running(acquire, replica.url, decoding=True), now)
        session.expires_at = now + ttl_s
        return True

    def close_lease(self, lease_id: str, outcome: Outcome, now: float) -> bool:
        if session := self.unary.get(lease_id):
            self._dispatcher.release(session, Release(outcome=outcome), now)
            self.end(session, now)
        return session is not None
