"""The only way into the core, and the only way out.

The shell calls `receive`, `tick` and the rest as things happen. Then it calls `flush`, which grants what can
be granted, and returns one `Ready` with all that the shell has to do.

With an election, the shell also calls `election_renewed` and `stand_by`. Every way to an acknowledgement or a
grant looks at the election lease first, so a broker that was stalled past its end says nothing more.

With a store, a broker that begins to lead takes no session until the shell has called `store_read` or
`store_failed`. The shell tries each `Ready.write` until it lands, and then calls `stored`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Final

from capq.broker.core.arrivals import Arrivals
from capq.broker.core.devices.sleepers import Action, SleepState
from capq.broker.core.devices.turns import DeviceTurns
from capq.broker.core.dispatcher import Dispatcher
from capq.broker.core.fleet.health import Probe
from capq.broker.core.fleet.members import Replicas
from capq.broker.core.fleet.registry import Fleet
from capq.broker.core.history import EndedLeases, FinishedLease
from capq.broker.core.ledger import Link, OutgoingMessages, SessionRecord
from capq.broker.core.pins import Pins
from capq.broker.core.placement.policy import Placement
from capq.broker.core.running import RunningLeases
from capq.broker.core.sessions import Sessions
from capq.broker.core.targets import Targets
from capq.broker.core.tenants.accounts import Tenants
from capq.broker.core.tenants.usage import UsageBook
from capq.broker.core.versions import ProtocolNeed
from capq.broker.core.views.fleet import FleetViews
from capq.broker.core.views.requests import RequestViews
from capq.broker.core.views.shapes import ReplicaView
from capq.broker.core.waiting import WaitingLeases
from capq.broker.core.writes import StoreContents, Write, Writes
from capq.config.broker import BrokerConfig
from capq.config.issuers import IssuerConfig
from capq.config.models import ModelConfig
from capq.config.pools import PoolConfig
from capq.config.prices import PriceConfig
from capq.config.tenants import TenantConfig
from capq.engines.engine import EngineFacts, EngineLoad
from capq.limits.prices import Prices
from capq.protocol.enums import Outcome
from capq.protocol.messages import (
    Acquire,
    BatchProgress,
    Beat,
    BrokerMessage,
    Checkpoint,
    FirstToken,
    FrontendMessage,
    Goodbye,
    Hello,
    Issuer,
    KeyShard,
    ModelPrice,
    Pin,
    ProviderLimits,
    Recall,
    Rejection,
    Release,
    Routes,
    Running,
    SharesHeld,
    UsageQuestion,
    UsageReport,
)

TICK_S: Final = 0.1
LOGGED_AT_ONCE: Final = 200  # A reload may change every replica. The rest follow in the next flushes.
SWAPS_AT_ONCE: Final = 4  # A load lets a request in at once, and then the next model may follow.
PINS_SHARE_OF_INDEX: Final = 0.125
TRUSTED_PART_OF_LEASE: Final = 0.8  # The rest allows for a clock that runs slower than the store's.


class Ready:
    """All that the shell has to do after a `flush`."""

    def __init__(
        self,
        messages: dict[Link, list[BrokerMessage]],
        closed: list[Link],
        changed_replicas: list[ReplicaView],
        to_probe: list[str],
        actions: list[Action],
        finished: list[FinishedLease],
        questions: list[tuple[Link, UsageQuestion]],
        write: Write | None,
        wake_at: float,
    ) -> None:
        self.messages = messages
        self.closed = closed
        self.changed_replicas = changed_replicas  # Their state or capacity may be news for the log.
        self.to_probe = to_probe  # A frontend could not reach these replicas.
        self.actions = actions  # On replicas that share a device.
        self.finished = finished  # Only where a trace is recorded.
        self.questions = questions  # The shell answers them from the store.
        self.write = write
        self.wake_at = wake_at  # When to call `tick`.


class Broker:
    """Decides who holds each slot, from messages, probes and the time."""

    def __init__(
        self,
        name: str,
        settings: BrokerConfig,
        pools: Mapping[str, PoolConfig],
        now: float,
        *,
        recover: bool,
        has_store: bool = False,
    ) -> None:
        """`name` must differ for each start. `recover` may be false only if no frontend can hold a slot."""
        self.is_standby = bool(settings.elect)
        self._name, self._terms, self._leads_until = name, 0, math.inf
        self._timers = settings.session
        self._window_s = self._timers.timeout + self._timers.margin
        self._recovered_at = now + self._window_s if recover else now
        self._ticked_at, self._chores_at = now, now + TICK_S
        self._to_log: Replicas = {}
        self._to_probe: list[str] = []
        self._questions: list[tuple[Link, UsageQuestion]] = []
        self._issuers: tuple[Issuer, ...] = ()
        self._has_store, self._awaits_store, self._spending_at = has_store, False, now

        pin_memory = int(settings.index_memory * PINS_SHARE_OF_INDEX)
        book = self._book = UsageBook(name, has_store=has_store)
        fleet, tenants = self._fleet, self._tenants = Fleet(), Tenants(book)
        pins = self._pins = Pins(pin_memory, has_store=has_store)
        self._writes = Writes(book, pins)
        outgoing = self._outgoing = OutgoingMessages()
        placement = self._placement = Placement(settings.index_memory - pin_memory)
        targets = self._targets = Targets()
        history = self._history = EndedLeases(targets, records_trace=bool(settings.record_trace))
        waiting = self._waiting = WaitingLeases(placement, outgoing, history)
        turns = self._turns = DeviceTurns(fleet.states, waiting)
        running = self._running = RunningLeases(fleet, placement, book, waiting, history, turns)
        dispatcher = Dispatcher(fleet, placement, tenants, outgoing, waiting, running, turns)
        self._dispatcher = dispatcher
        dispatcher.granting = not (recover or settings.elect)
        self._arrivals = Arrivals(fleet, placement, tenants, pins, waiting, running, dispatcher)
        self._sessions = Sessions(name, settings.session, fleet, book, self._arrivals, dispatcher, outgoing)
        self._notices = self._sessions.notices
        sessions = self._sessions
        self.views = FleetViews(fleet, placement, tenants, targets, waiting, dispatcher, sessions, turns)
        self.requests = RequestViews(fleet, waiting, history, dispatcher, sessions, turns, targets)
        self.configure(pools, now)
        self._await_store()

    @property
    def recovering(self) -> bool:
        """Whether it is in its recovery window, where it grants nothing until frontends have declared."""
        return not (self._dispatcher.granting or self.is_standby)

    @property
    def has_queue_work(self) -> bool:
        """Whether `flush` would go through a queue. If so, the shell flushes once for several inputs."""
        return bool(self._waiting.due) or self._turns.is_due or self._fleet.states.changes is not None

    # The election.

    def leads(self, now: float) -> bool:
        """Says whether it leads, and stands by first if its election lease has ended."""
        if now >= self._leads_until:
            self.stand_by(now)
        return not self.is_standby

    def election_renewed(self, sent_at: float, lease_s: float, now: float) -> None:
        """Notes that the store gave or renewed the election lease, which it was asked for at `sent_at`."""
        until = sent_at + TRUSTED_PART_OF_LEASE * lease_s
        if self.leads(now):
            self._leads_until = until
        elif now < until:
            self._terms += 1
            self._sessions.broker_name = f"{self._name}.{self._terms}"
            self.is_standby, self._leads_until, self._recovered_at = False, until, now + self._window_s
            self._await_store()

    def stand_by(self, now: float) -> None:
        """Forgets every session, since another broker may change all that they hold."""
        self.is_standby, self._dispatcher.granting, self._leads_until = True, False, math.inf
        self._sessions.has_had_frontend = False
        self._turns.stand_by()
        for session in self._sessions.all():
            self._sessions.end(session, now)

    # The store.

    @property
    def term(self) -> int:
        """The number of elections that it has won. What was read in an earlier term may be out of date."""
        return self._terms

    @property
    def lacks_store(self) -> bool:
        """Whether it has yet to get the store's contents in this term."""
        return not self._book.is_known

    @property
    def max_pins(self) -> int:
        return self._pins.max_entries

    def set_clock(self, unix_time: float, now: float) -> None:
        self._book.unix_offset = unix_time - now

    def store_read(self, contents: StoreContents, now: float) -> None:
        self._writes.read(contents)
        self._stop_awaiting_store(now)

    def store_failed(self, now: float) -> None:
        """Goes on without the store's contents, and refuses only what needs them."""
        self._stop_awaiting_store(now)

    def stored(self, now: float) -> None:
        self._writes.stored(now)

    def hurry_write(self, now: float) -> None:
        """Has what waits for the store written without the usual gap."""
        self._writes.hurry(now)

    def _await_store(self) -> None:
        if self._has_store:
            self._awaits_store = True
            self._book.await_store()
            self._notices.forget_keys()

    def _stop_awaiting_store(self, now: float) -> None:
        if self._awaits_store:  # No frontend could declare its leases so far.
            self._awaits_store, self._recovered_at = False, now + self._window_s

    # The settings and the replicas.

    def configure(self, pools: Mapping[str, PoolConfig], now: float) -> None:
        self._fleet.configure(pools, now)
        self._follow_fleet(now)
        self._announce_routes()

    def configure_tenants(
        self, tenants: Mapping[str, TenantConfig], now: float, *, lacks_some: bool = False
    ) -> None:
        """Sets the tenants. With `lacks_some`, a store that cannot be read may have more, or more keys."""
        self._tenants.configure(tenants, now)
        self._tenants.lacks_some = lacks_some
        self._announce_routes()

    def configure_keys(self, shards: Iterable[KeyShard]) -> None:
        self._notices.tell_keys(shards)

    def configure_issuers(self, issuers: Iterable[IssuerConfig]) -> None:
        self._issuers = tuple([Issuer(**each.model_dump(exclude_none=True)) for each in issuers])
        self._announce_routes()

    def configure_prices(self, prices: Mapping[str, PriceConfig]) -> None:
        self._book.prices = Prices(
            ModelPrice(name, each.input, each.input if each.cached is None else each.cached, each.output)
            for name, each in prices.items()
        )
        self._announce_routes()

    def configure_models(self, models: Mapping[str, ModelConfig]) -> None:
        self._targets.configure(models)
        self._announce_routes()

    def set_checkpoint(self) -> int:
        """Asks all sessions to confirm that they have what was sent so far."""
        return self._notices.set_checkpoint()

    def frontends_behind(self, checkpoint: int) -> list[str]:
        return [
            s.name for s in self._sessions.streaming.values() if s.is_frontend and s.checkpoint < checkpoint
        ]

    def frontends_at(self, checkpoint: int) -> list[str]:
        return [s.name for s in self._sessions.streaming.values() if s.checkpoint >= checkpoint]

    def frontends_older_than(self, need: ProtocolNeed) -> list[str]:
        return [
            s.name for s in self._sessions.streaming.values() if s.is_frontend and s.protocol < need.protocol
        ]

    def require_protocol(self, need: ProtocolNeed, now: float) -> None:
        """Refuses older frontends from now on. Call it before they can hear of the settings that need it."""
        self._sessions.require(need, now)

    def probed(self, url: str, probe: Probe, detail: str, now: float) -> None:
        if replica := self._fleet.find(url):
            self._fleet.evidence.probed(replica, probe, detail, now)

    def described(self, url: str, facts: EngineFacts, now: float) -> None:
        if replica := self._fleet.find(url):
            self._fleet.evidence.described(replica, facts, now)

    def recall_slots(self, url: str, slots: int, now: float) -> None:
        """Starts a replica from the slots that an earlier broker had learned."""
        if replica := self._fleet.find(url):
            self._fleet.evidence.recall_slots(replica, slots, now)

    def load_read(self, url: str, load: EngineLoad | None, now: float) -> None:
        """Takes what an engine says that it is doing, or None if it gave no answer in time."""
        if replica := self._fleet.find(url):
            self._fleet.evidence.load_read(replica, load, now)
            if load:
                self._placement.load_read(replica, load)
                self._turns.load_read(replica, now)

    def may_act(self, action: Action, now: float) -> bool:
        """Says whether an action is still wanted. The shell asks just before it changes an engine."""
        return self.leads(now) and not action.is_outdated

    def acted(self, action: Action, found: SleepState, cause: str, took_s: float, now: float) -> None:
        """Takes an action's result. `took_s` is how long the engine took to sleep or wake."""
        self._follow_fleet(now)
        self._turns.acted(action, found, cause, took_s, now)

    def tested(self, url: str, rank: int, now: float, *, was_refused: bool) -> None:
        """Notes that a rank has served a test request, and so has not stalled, or that it takes none."""
        if replica := self._fleet.find(url):
            self._fleet.evidence.tested(replica, rank, now, was_refused=was_refused)

    def evacuate(self, url: str) -> None:
        """Has frontends resume a drained replica's streams elsewhere. That lasts as long as the drain."""
        if replica := self._fleet.find(url):
            self._fleet.evacuate(replica)

    def eject(self, url: str, cause: str, now: float) -> None:
        if replica := self._fleet.find(url):
            replica.health.eject(cause, now)
            self._fleet.states.review(replica, now)

    # Sessions.

    def receive(self, link: Link, messages: Iterable[FrontendMessage], now: float) -> None:
        if not self.leads(now) or self._awaits_store:
            self._outgoing.close(link)
        for message in messages:
            if self._fleet.states.changes:
                self._follow_fleet(now)
            if link.session:
                self._receive(link.session, message, now)
            elif type(message) is Hello and not link.closed:
                self._sessions.hello_part(link, message, now)

    def _receive(self, session: SessionRecord, message: FrontendMessage, now: float) -> None:
        match message:
            case Acquire():
                self._arrivals.acquire(session, message, now)
            case Release():
                self._dispatcher.release(session, message, now)
            case FirstToken():
                if lease := session.leases.get(message.lease):
                    self._running.first_token(lease, message.after_s, now)
            case Beat():
                self._sessions.beat(session, message, now)
                if message.is_leaving:
                    self._writes.hurry(now)
            case Running():
                self._arrivals.declare(session, message, now)
            case Recall():
                self._arrivals.recall(message, now)
            case UsageReport():
                self._tenants.count_report(session.id, message, now, has_recovered=self._dispatcher.granting)
            case UsageQuestion() if session.link:
                self._questions.append((session.link, message))
            case Checkpoint():
                session.checkpoint = message.number
            case Rejection():
                self._history.add_rejection(session, message, now)
            case ProviderLimits():
                if (lease := session.leases.get(message.lease)) and lease.replica:
                    self._fleet.evidence.limits_told(lease.replica, lease, message, now)
            case Pin():
                self._arrivals.pin(message)
            case SharesHeld():
                self._sessions.shares.answered(session, message.version)
            case BatchProgress():
                self.views.batches.note(message, now)
            case Goodbye():
                self._sessions.end(session, now)

    def disconnect(self, link: Link, now: float) -> None:
        self._sessions.disconnect(link, now)

    def open_lease(self, link: Link, lease_id: str, acquire: Acquire, now: float) -> None:
        """Asks for a unary lease, whose answer goes to `link`. Its TTL starts with `renew_lease`."""
        self._follow_fleet(now)
        if self.leads(now):
            self._sessions.open_lease(link, lease_id, acquire, now)
        else:
            self._outgoing.close(link)

    def renew_lease(self, lease_id: str, replica_url: str, ttl_s: float, now: float) -> bool:
        """Renews a unary lease, or declares it on that replica. Says whether it now holds a slot."""
        self._follow_fleet(now)
        return self.leads(now) and self._sessions.renew_lease(lease_id, replica_url, ttl_s, now)

    def close_lease(self, lease_id: str, outcome: Outcome, now: float) -> bool:
        """Releases a unary lease, and says whether there was one."""
        return self._sessions.close_lease(lease_id, outcome, now)

    # The clock, and the way out.

    def tick(self, now: float) -> None:
        if now - self._ticked_at > TICK_S + self._timers.margin / 2:
            self._put_off_deadlines(now + self._timers.margin)
        self._ticked_at = now
        self.leads(now)
        self._placement.tick()
        self._waiting.wake(now)
        if now >= self._chores_at - TICK_S / 2:  # Held waiters may ask for a tick each millisecond.
            self._do_chores(now)

    def flush(self, now: float) -> Ready:
        self.leads(now)
        self._follow_fleet(now)
        if self._waiting.due:
            self._dispatcher.dispatch(now)
            self._follow_fleet(now)
        actions = self._swap(now) if self._turns.is_due or self._turns.actions else []
        changed = self._take_to_log(now) if self._to_log else []
        to_probe, self._to_probe = self._to_probe, []
        finished = self._history.take_finished() if self._history.finished else []
        wake_at = now if self._to_log else min(self._chores_at, self._waiting.wake_at)
        questions, self._questions = self._questions, []
        write = self._writes.take(now) if self._writes.is_due else None
        return Ready(*self._outgoing.take(), changed, to_probe, actions, finished, questions, write, wake_at)

    def _swap(self, now: float) -> list[Action]:
        """Moves the devices on, and grants what that has made room for."""
        turns = self._turns
        for _ in range(SWAPS_AT_ONCE):
            if not (turns.is_due and self._dispatcher.granting):
                break
            self._dispatcher.plan_turns(now)
            self._follow_fleet(now)
            self._dispatcher.dispatch(now)
        actions = turns.actions.copy()
        turns.actions.clear()
        return actions

    def _take_to_log(self, now: float) -> list[ReplicaView]:
        replicas = list(islice(self._to_log, LOGGED_AT_ONCE))
        for replica in replicas:
            del self._to_log[replica]
        return [self.views.of_replica(each, now) for each in replicas]

    def _follow_fleet(self, now: float) -> None:
        """Passes the fleet's changes on. Frontends must hear of a replica before any grant on it."""
        if changes := self._fleet.states.take_changes():
            self._notices.tell_replicas(changes.replicas)
            self._dispatcher.fleet_changed(changes, now)
            self._to_log |= changes.replicas
            self._to_probe += [each.url for each in changes.suspects]

    def _announce_routes(self) -> None:
        pools, tenants = tuple(self._fleet.routes.values()), tuple(self._tenants.infos.values())
        models, prices = self._targets.routes, self._book.prices.listed
        self._notices.tell_routes(
            Routes(pools, tenants, models, prices, self._issuers, self._tenants.lacks_some)
        )

    def _do_chores(self, now: float) -> None:
        self._chores_at = now + TICK_S if self._sessions.expire_some(now) else now
        if self.recovering and now >= self._recovered_at and not self._awaits_store:
            self._dispatcher.granting = True
            self._fleet.stop_expecting()
            self._sessions.announce_recovery()
        self._fleet.states.tick(now)
        self._follow_fleet(now)
        self._waiting.time_out(now)
        self._turns.is_due |= self._turns.has_any
        self._writes.tick(now)
        if now >= self._spending_at and self._dispatcher.granting:
            self._spending_at = now + self._timers.beat
            self._notices.tell_spending(now)
        if self._sessions.shares.has_work and not self.recovering:
            self._sessions.shares.allot(replica for replica in self._fleet.replicas.values() if replica.pools)

    def _put_off_deadlines(self, until: float) -> None:
        """Gives everyone more time after a stall, since beats and Hellos may be waiting in the sockets."""
        self._recovered_at = max(self._recovered_at, until)
        for session in self._sessions.all():
            session.expires_at = max(session.expires_at, until)
