"""The broker's side of sessions. docs/guarantees.md has the rules and the promise that they keep.

The shell calls `receive`, `tick` and the rest as things happen, and then `flush`, which grants what
can be granted and returns the links that have something to send.

With an election, it also calls `lease_renewed` and `stand_by`. Every way to an acknowledgement or a grant
looks at the election lease first, so a broker that was stalled past its end says nothing more.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from capq.broker.core.announcements import replica_info
from capq.broker.core.dispatcher import Dispatcher
from capq.broker.core.fleet import Fleet
from capq.broker.core.ledger import Link, Outgoing, Replica, Session
from capq.broker.core.placement import Placement
from capq.broker.core.shares import Dealer
from capq.config.broker import BrokerConfig
from capq.config.pools import PoolConfig
from capq.config.tenants import TenantConfig
from capq.protocol.messages import (
    HASH_VERSION,
    Ack,
    Acquire,
    Beat,
    FirstToken,
    FrontendMessage,
    Goodbye,
    Hello,
    Outcome,
    Pin,
    Recall,
    Release,
    ReplicaInfo,
    Routes,
    Running,
    SharesHeld,
)

TICK_S = 0.1
RECALLS_PER_BEAT = 2048  # over all sessions, so that a restart's recalls never stall the loop
LEASES_EXPIRED_AT_ONCE = 1000  # or a few more, since a session ends whole
MOST_HELLO_PARTS = 10_000
PINS_SHARE_OF_INDEX = 0.125
TRUSTED_PART_OF_LEASE = 0.8  # the rest allows for a clock that runs slower than the store's


class Broker:
    def __init__(
        self, name: str, settings: BrokerConfig, pools: Mapping[str, PoolConfig], now: float, *, recover: bool
    ) -> None:
        """`name` differs for each start. Without `recover`, no frontend can have outlived the last broker."""
        pin_memory = int(settings.index_memory * PINS_SHARE_OF_INDEX)
        self._name = self._term_name = name
        self._terms = 0
        self._leads_until = math.inf
        self._timers = settings.session
        self._expiry_s = self._timers.timeout + self._timers.margin
        self._recovered_at = now + self._expiry_s if recover else now
        self._ticked_at, self._chores_at = now, now + TICK_S
        self._announced: dict[Replica, ReplicaInfo] = {}
        self._outgoing = Outgoing()
        self._dealer = Dealer(self._outgoing)
        self.placement = Placement(settings.index_memory - pin_memory)
        self.fleet = Fleet(self.placement)
        self.dispatcher = Dispatcher(self.fleet, self.placement, self._outgoing, pin_memory)
        self.dispatcher.granting = not (recover or settings.elect)
        self.sessions: dict[str, Session] = {}
        self.unary: dict[str, Session] = {}
        self.is_standby = bool(settings.elect)
        self.changes: list[Replica] = []  # for the shell's log, which clears it
        self.configure(pools, now)

    @property
    def recovering(self) -> bool:
        return not (self.dispatcher.granting or self.is_standby)

    @property
    def wake_at(self) -> float:
        """When `tick` must be called next."""
        return min(self._chores_at, self.placement.wake_at)

    def leads(self, now: float) -> bool:
        """Stands by first, if the election lease has ended. Without an election, a broker always leads."""
        if now >= self._leads_until:
            self.stand_by(now)
        return not self.is_standby

    def lease_renewed(self, sent_at: float, lease_s: float, now: float) -> None:
        """The store gave or renewed the election lease, at some time after we sent the request."""
        until = sent_at + TRUSTED_PART_OF_LEASE * lease_s
        if self.leads(now):
            self._leads_until = until
        elif now < until:
            self._terms += 1
            self._term_name = f"{self._name}.{self._terms}"  # a new name makes frontends retell their prompts
            self.is_standby, self._leads_until, self._recovered_at = False, until, now + self._expiry_s

    def stand_by(self, now: float) -> None:
        """Forgets every session, since another broker may change all that they hold."""
        self.is_standby, self.dispatcher.granting, self._leads_until = True, False, math.inf
        for sessions in (self.sessions, self.unary):
            while sessions:
                self._end(sessions.popitem()[1], now)

    def configure(self, pools: Mapping[str, PoolConfig], now: float) -> None:
        old_routes = self.fleet.routes
        for pool in self.fleet.configure(pools, now):
            self.dispatcher.close_pool(pool, now)
        self._announce()
        self._dealer.fleet_changed = True
        self._announce_routes(old_routes)

    def configure_tenants(self, tenants: Mapping[str, TenantConfig], now: float) -> None:
        old_routes = self.fleet.routes
        self.fleet.routes = replace(old_routes, tenants=self.dispatcher.tenants.configure(tenants, now))
        self._announce_routes(old_routes)

    def receive(self, link: Link, messages: Iterable[FrontendMessage], now: float) -> None:
        if not self.leads(now):
            self._outgoing.close(link)
        dispatcher = self.dispatcher
        for message in messages:
            session = link.session
            if session is None:
                if type(message) is Hello and not link.closed:
                    self._hello_part(link, message, now)
            elif type(message) is Acquire:
                dispatcher.acquire(session, message, now)
            elif type(message) is Release:
                dispatcher.release(session, message, now)
            elif type(message) is FirstToken:
                dispatcher.first_token(session, message, now)
            else:
                self._receive_rare(session, message, now)

    def _receive_rare(self, session: Session, message: FrontendMessage, now: float) -> None:
        match message:
            case Beat():
                self._beat(session, message, now)
            case Running():
                self.dispatcher.declare(session, message, now)
            case Recall():
                self.dispatcher.recall(session, message, now)
            case Pin():
                self.dispatcher.pin(message)
            case SharesHeld():
                self._dealer.answered(session, message.version)
            case Goodbye():
                self._end(self.sessions.pop(session.id), now)

    def disconnect(self, link: Link, now: float) -> None:
        """A broken stream frees no token: its requests may still be running. Only waiters go."""
        if session := link.session:
            for lease in [lease for lease in session.leases.values() if not lease.replica]:
                self.dispatcher.end(lease, now)
        self._outgoing.close(link)

    def tick(self, now: float) -> None:
        if now - self._ticked_at > TICK_S + self._timers.margin / 2:
            self._put_off_deadlines(now + self._timers.margin)
        self._ticked_at = now
        self.leads(now)
        self.placement.tick(now)
        self.dispatcher.wake()
        if now >= self._chores_at - TICK_S / 2:  # placement may ask for a tick each millisecond
            self._do_chores(now)

    def flush(self, now: float) -> Iterable[Link]:
        self.leads(now)
        if self.fleet.to_announce:
            self._announce()
        self.dispatcher.dispatch(now)
        return self._outgoing.take()

    def open_lease(self, link: Link, lease_id: str, acquire: Acquire, now: float) -> None:
        """A unary lease is a session of one. Its TTL starts with the first `renew_lease`."""
        if not self.leads(now):
            self._outgoing.close(link)
            return
        link.session = self.unary[lease_id] = Session(lease_id, math.inf, link=link)
        self.dispatcher.acquire(link.session, acquire, now)

    def renew_lease(self, lease_id: str, replica_url: str, ttl_s: float, now: float) -> bool:
        if not self.leads(now):
            return False
        session = self.unary.get(lease_id)
        if session is None or not any(lease.replica for lease in session.leases.values()):
            replica = self.fleet.find(replica_url)
            if replica is None:
                return False
            session = self.unary.setdefault(lease_id, Session(lease_id, now))
            acquire = Acquire(pool=replica.pools[0].name if replica.pools else "", request_id=lease_id)
            self.dispatcher.declare(session, Running(acquire, replica.url, decoding=True), now)
        session.expires_at = now + ttl_s
        return True

    def close_lease(self, lease_id: str, outcome: Outcome, now: float) -> bool:
        session = self.unary.pop(lease_id, None)
        if session:
            self.dispatcher.release(session, Release(outcome=outcome), now)
            self._end(session, now)
        return session is not None

    def _do_chores(self, now: float) -> None:
        self._chores_at = now + TICK_S if self._expire_some(now) else now
        if self.recovering and now >= self._recovered_at:
            self.dispatcher.start_granting(now)
            for session in self.sessions.values():
                self._acknowledge(session)
                self._outgoing.send(session, self.fleet.routes)
        self.fleet.tick(now)
        self.dispatcher.tick(now)
        if self._dealer.has_work and not self.recovering:
            self._dealer.deal(replica for replica in self.fleet.replicas.values() if replica.pools)

    def _expire_some(self, now: float) -> bool:
        """Says whether that was all of them."""
        ended = 0
        for sessions in (self.sessions, self.unary):
            for session in [each for each in sessions.values() if each.expires_at <= now]:
                if ended >= LEASES_EXPIRED_AT_ONCE:
                    return False
                ended += len(session.leases)
                self._end(sessions.pop(session.id), now)
        return True

    def _put_off_deadlines(self, until: float) -> None:
        """We were stalled, so beats and Hellos may be waiting in our own sockets."""
        self._recovered_at = max(self._recovered_at, until)
        for session in (*self.sessions.values(), *self.unary.values()):
            session.expires_at = max(session.expires_at, until)

    def _hello_part(self, link: Link, part: Hello, now: float) -> None:
        link.hello_parts.append(part)
        if len(link.hello_parts) > MOST_HELLO_PARTS:
            self._outgoing.close(link)
        elif not part.more:
            parts, link.hello_parts = link.hello_parts, []
            self._hello(link, parts, now)

    def _hello(self, link: Link, parts: list[Hello], now: float) -> None:
        hello = parts[0]
        session = self.sessions.setdefault(hello.session, Session(hello.session, now, generation=-1))
        if hello.generation <= session.generation:
            self._outgoing.close(link)
            return
        if session.link:
            self._outgoing.close(session.link)
        link.session, session.link = session, link
        session.generation, session.name = hello.generation, hello.name
        session.zone, session.is_frontend = hello.zone, hello.frontend
        session.same_hashing = hello.hash_version == HASH_VERSION
        self._beat(session, Beat(), now)
        # Every session gets the same objects, so that each is encoded once.
        known = self._announced
        self._announced = {
            each: known.get(each) or replica_info(each) for each in self.fleet.replicas.values()
        }
        link.outbox += self._announced.values()
        self._outgoing.send(session, self.fleet.routes)
        if hello.wants_shares:
            self._dealer.join(session, hello.shares)

        running = {each.acquire.lease: each for part in parts for each in part.running}
        for lease in [lease for number, lease in session.leases.items() if number not in running]:
            self.dispatcher.end(lease, now)
        for each in running.values():
            self.dispatcher.declare(session, each, now)
        for part in parts:
            for acquire in part.waiting:
                self.dispatcher.acquire(session, acquire, now, is_new=False)

    def _beat(self, session: Session, beat: Beat, now: float) -> None:
        session.expires_at, session.last_beat = now + self._expiry_s, beat.number
        for url in beat.active_replicas:
            if replica := self.fleet.find(url):
                replica.health.progress_at = now
        self._acknowledge(session)

    def _acknowledge(self, session: Session) -> None:
        timers, recall = self._timers, RECALLS_PER_BEAT // len(self.sessions) + 1
        ack = Ack(session.last_beat, self._term_name, self.recovering, timers.timeout, timers.beat, recall)
        self._outgoing.send(session, ack)

    def _end(self, session: Session, now: float) -> None:
        if session.link:
            self._outgoing.close(session.link)
        for lease in list(session.leases.values()):
            self.dispatcher.end(lease, now)
        self._dealer.leave(session)

    def _announce_routes(self, old_routes: Routes) -> None:
        if self.fleet.routes != old_routes:
            for session in self.sessions.values():
                self._outgoing.send(session, self.fleet.routes)

    def _announce(self) -> None:
        changed = {replica: replica_info(replica) for replica in self.fleet.to_announce}
        self._announced.update((each, info) for each, info in changed.items() if each in self._announced)
        infos = [info for replica, info in changed.items() if replica.pools]
        for session in self.sessions.values():
            for info in infos:
                self._outgoing.send(session, info)
        self.changes += self.fleet.to_announce
        self.fleet.to_announce.clear()
        self._dealer.fleet_changed = True
