"""What all sessions are told: replicas, routes, keys, and what tenants have spent."""

from __future__ import annotations

from collections.abc import Iterable

from capq.broker.core.fleet.announcements import replica_info
from capq.broker.core.fleet.members import Replica
from capq.broker.core.fleet.registry import Fleet
from capq.broker.core.ledger import OutgoingMessages, SessionRecord
from capq.broker.core.shares import ShareAllocator
from capq.broker.core.tenants.usage import UsageBook
from capq.limits.budgets import Budget
from capq.protocol.messages import BrokerMessage, Checkpoint, Hello, KeyShard, ReplicaInfo, Routes, Spending


class Notices:
    """Tells a new stream everything, and all streams each change."""

    def __init__(
        self,
        sessions: dict[str, SessionRecord],
        fleet: Fleet,
        book: UsageBook,
        shares: ShareAllocator,
        outgoing: OutgoingMessages,
    ) -> None:
        self._sessions = sessions
        self._fleet = fleet
        self._book = book
        self._shares = shares
        self._outgoing = outgoing
        self._routes = Routes()
        self._infos: dict[Replica, ReplicaInfo] = {}  # All sessions get these, which are encoded once.
        self._key_shards: dict[int, KeyShard] = {}
        self._checkpoint = 0
        self._told_workers = 0

    def greet(self, session: SessionRecord, hello: Hello, now: float, *, has_recovered: bool) -> None:
        self._infos = {
            each: self._infos.get(each) or replica_info(each) for each in self._fleet.replicas.values()
        }
        if hello.frontend:  # The keys come first, since the routes let requests in.
            held = hello.key_digests
            shards = [each for number, each in self._key_shards.items() if each.digest != held.get(number, 0)]
            self._outgoing.send(session, *shards)
        self._outgoing.send(session, *self._infos.values(), self._routes)
        if self._checkpoint:
            self._outgoing.send(session, Checkpoint(self._checkpoint))
        if has_recovered and self._routes.tenants:
            self._outgoing.send(session, self._spending(self._book.budgets.values(), now))

    def tell_replicas(self, replicas: Iterable[Replica]) -> None:
        changed = {replica: replica_info(replica) for replica in replicas}
        self._infos.update((each, info) for each, info in changed.items() if each in self._infos)
        if infos := [info for replica, info in changed.items() if replica.pools]:
            self._tell_all(*infos)
        self._shares.fleet_changed |= bool(changed)

    def tell_routes(self, routes: Routes) -> None:
        self._shares.fleet_changed = True
        if routes != self._routes:
            self._routes = routes
            self._tell_all(routes)

    def tell_recovery(self) -> None:
        self._tell_all(self._routes)  # Now it replaces the pools that each session knew.
        self._book.changed_budgets = dict.fromkeys(self._book.budgets.values())
        self._told_workers = 0

    def tell_keys(self, shards: Iterable[KeyShard]) -> None:
        changed = [each for each in shards if each != self._key_shards.get(each.number)]
        self._key_shards.update((each.number, each) for each in changed)
        for session in self._sessions.values() if changed else ():
            if session.is_frontend:
                self._outgoing.send(session, *changed)

    def forget_keys(self) -> None:
        """Leaves frontends with the keys that they have, since another broker may have changed them."""
        self._key_shards = {}

    def tell_spending(self, now: float) -> None:
        changed, workers = self._book.changed_budgets, self._count_workers()
        if self._routes.tenants and (changed or workers != self._told_workers):
            self._book.changed_budgets, self._told_workers = {}, workers
            self._tell_all(self._spending(changed, now))

    def set_checkpoint(self) -> int:
        self._checkpoint += 1
        self._tell_all(Checkpoint(self._checkpoint))
        return self._checkpoint

    def _spending(self, budgets: Iterable[Budget], now: float) -> Spending:
        at = now + self._book.unix_offset
        spent = {each.tenant: each.spent(at) for each in budgets if each.is_set and each.is_known}
        return Spending(self._count_workers(), spent)

    def _count_workers(self) -> int:
        """Counts those that may serve without the broker. With no shares, a frontend still has fallbacks."""
        return sum([each.is_frontend or self._shares.has_joined(each) for each in self._sessions.values()])

    def _tell_all(self, *messages: BrokerMessage) -> None:
        for session in self._sessions.values():
            self._outgoing.send(session, *messages)
