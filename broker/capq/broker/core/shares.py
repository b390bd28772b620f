"""Allots each replica's capacity among the workers, for use while they cannot reach the broker.

A worker is taken to hold the larger of its old and its new share until it has answered. It is allotted only
what nobody else may still hold, so the shares in use never sum to more than the capacity. That goes for
keeping a share too: one that a worker brings back after it expired may have been allotted to another.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Final

from capq.broker.core.fleet.members import Replica
from capq.broker.core.ledger import OutgoingMessages, SessionRecord
from capq.protocol.enums import ReplicaState
from capq.protocol.messages import Shares

SHARES_AT_ONCE: Final = 5000  # Replicas times workers. A larger allotment goes on at the next ticks.


@dataclass(slots=True)
class _Holding:
    may_hold: dict[str, int] = field(default_factory=dict)  # By replica URL.
    last_sent: Shares | None = None


class ShareAllocator:
    """Knows what each worker may hold, and sends it new shares when the fleet or the workers change."""

    def __init__(self, outgoing: OutgoingMessages) -> None:
        self.fleet_changed = self._holdings_changed = False
        self._capacities: dict[str, int] = {}
        self._outgoing = outgoing
        self._holdings: dict[SessionRecord, _Holding] = {}
        self._held: Counter[str] = Counter()  # The sum of all that may be held.
        self._pending: dict[SessionRecord, None] = {}
        self._version = 0

    @property
    def has_work(self) -> bool:
        return self.fleet_changed or self._holdings_changed or bool(self._pending)

    def has_joined(self, session: SessionRecord) -> bool:
        return session in self._holdings

    def join(self, session: SessionRecord, held: dict[str, int]) -> None:
        holding = self._holdings.setdefault(session, _Holding())
        holding.last_sent = None
        self._hold(holding, held)
        self._holdings_changed = True

    def leave(self, session: SessionRecord) -> None:
        if holding := self._holdings.pop(session, None):
            self._hold(holding, {})
            self._pending.pop(session, None)
            self._holdings_changed = True

    def answered(self, session: SessionRecord, version: int) -> None:
        holding = self._holdings.get(session)
        if (
            holding
            and (sent := holding.last_sent)
            and sent.version == version
            and holding.may_hold != sent.tokens
        ):
            self._hold(holding, sent.tokens)
            self._holdings_changed = True

    def allot(self, replicas: Iterable[Replica]) -> None:
        capacities = {replica.url: _capacity_to_share(replica) for replica in replicas}
        if self._holdings_changed or capacities != self._capacities:
            self._pending |= dict.fromkeys(self._holdings)  # Those that are pending keep their places.
        self.fleet_changed = self._holdings_changed = False
        self._capacities = capacities
        self._version += 1
        numbers = {session: number for number, session in enumerate(self._holdings)}
        for session in list(islice(self._pending, SHARES_AT_ONCE // (len(capacities) + 1) + 1)):
            del self._pending[session]
            if session.link:
                self._allot_to(session, _fair_shares(capacities, numbers[session], len(numbers)))

    def _allot_to(self, session: SessionRecord, fair_shares: dict[str, int]) -> None:
        holding, shares = self._holdings[session], {}
        for url, fair in fair_shares.items():
            held_by_others = self._held[url] - holding.may_hold.get(url, 0)
            if (share := min(fair, self._capacities[url] - held_by_others)) > 0:
                shares[url] = share
        if holding.last_sent is None or holding.last_sent.tokens != shares:
            raised = {url: share for url, share in shares.items() if share > holding.may_hold.get(url, 0)}
            self._hold(holding, holding.may_hold | raised)
            holding.last_sent = Shares(self._version, shares)
            self._outgoing.send(session, holding.last_sent)

    def _hold(self, holding: _Holding, shares: dict[str, int]) -> None:
        held = self._held
        if shares != holding.may_hold:
            held.update(shares)
            for url, share in holding.may_hold.items():
                held[url] -= share
                if not held[url]:
                    del held[url]
        holding.may_hold = shares


def _capacity_to_share(replica: Replica) -> int:
    """Gives a replica's capacity once that is known. Before its first answer it may be a mere default."""
    if replica.device:  # Only the broker knows whether it is awake.
        return 0
    is_known = replica.limiter.configured or replica.health.was_ever_up
    # Workers do not count by model, so they get what one model has.
    return replica.limiter.capacity if is_known and replica.state is not ReplicaState.DRAINED else 0


def _fair_shares(capacities: dict[str, int], worker: int, workers: int) -> dict[str, int]:
    """Divides each capacity evenly. Each remainder starts at the worker where the last one ended."""
    shares, given = {}, 0
    for url, capacity in capacities.items():
        each, remainder = divmod(capacity, workers)
        if share := each + ((worker - given) % workers < remainder):
            shares[url] = share
        given += remainder
    return shares
