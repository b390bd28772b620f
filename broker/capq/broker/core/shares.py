"""Deals each replica's capacity among the workers, for use while they cannot reach the broker.

A worker is taken to hold the larger of its old and new share until it has answered. It is dealt only
what nobody else may still hold, so the shares in use never sum to more than the capacity. That goes for
keeping a share too: one that a worker brings back after it expired may have been dealt to another.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from capq.broker.core.ledger import Outgoing, Replica, Session
from capq.protocol.messages import ReplicaState, Shares

SHARES_AT_ONCE = 5000  # replicas times workers. A larger deal goes on at the next ticks


@dataclass(slots=True)
class _Hand:
    may_hold: dict[str, int] = field(default_factory=dict)
    dealt: Shares | None = None


class Dealer:
    def __init__(self, outgoing: Outgoing) -> None:
        self.fleet_changed = self._hands_changed = False
        self._capacities: dict[str, int] = {}
        self._outgoing = outgoing
        self._hands: dict[Session, _Hand] = {}
        self._claimed: Counter[str] = Counter()  # the sum of all that may be held
        self._to_deal: dict[Session, None] = {}
        self._version = 0

    @property
    def has_work(self) -> bool:
        return self.fleet_changed or self._hands_changed or bool(self._to_deal)

    def join(self, session: Session, held: dict[str, int]) -> None:
        hand = self._hands.setdefault(session, _Hand())
        hand.dealt = None
        self._hold(hand, held)
        self._hands_changed = True

    def leave(self, session: Session) -> None:
        if hand := self._hands.pop(session, None):
            self._hold(hand, {})
            self._to_deal.pop(session, None)
            self._hands_changed = True

    def answered(self, session: Session, version: int) -> None:
        hand = self._hands.get(session)
        if hand and hand.dealt and hand.dealt.version == version and hand.may_hold != hand.dealt.tokens:
            self._hold(hand, hand.dealt.tokens)
            self._hands_changed = True

    def deal(self, replicas: Iterable[Replica]) -> None:
        capacities = {replica.url: _capacity_to_share(replica) for replica in replicas}
        if self._hands_changed or capacities != self._capacities:
            self._to_deal |= dict.fromkeys(self._hands)  # those that are owed a turn keep their places
        self.fleet_changed = self._hands_changed = False
        self._capacities = capacities
        self._version += 1
        seats = {session: seat for seat, session in enumerate(self._hands)}
        for session in list(islice(self._to_deal, SHARES_AT_ONCE // (len(capacities) + 1) + 1)):
            del self._to_deal[session]
            if session.link:
                self._deal_to(session, _fair_shares(capacities, seats[session], len(seats)))

    def _deal_to(self, session: Session, fair_shares: dict[str, int]) -> None:
        hand, tokens = self._hands[session], {}
        for url, fair in fair_shares.items():
            held_by_others = self._claimed[url] - hand.may_hold.get(url, 0)
            if (share := min(fair, self._capacities[url] - held_by_others)) > 0:
                tokens[url] = share
        if hand.dealt is None or hand.dealt.tokens != tokens:
            raised = {url: share for url, share in tokens.items() if share > hand.may_hold.get(url, 0)}
            self._hold(hand, hand.may_hold | raised)
            hand.dealt = Shares(self._version, tokens)
            self._outgoing.send(session, hand.dealt)

    def _hold(self, hand: _Hand, tokens: dict[str, int]) -> None:
        claimed = self._claimed
        if tokens != hand.may_hold:
            claimed.update(tokens)
            for url, share in hand.may_hold.items():
                claimed[url] -= share
                if not claimed[url]:
                    del claimed[url]
        hand.may_hold = tokens


def _capacity_to_share(replica: Replica) -> int:
    """Before its first answer, a replica's capacity may be a mere default."""
    is_known = replica.configured_capacity or replica.health.was_ever_up
    return replica.capacity if is_known and replica.state is not ReplicaState.DRAINED else 0


def _fair_shares(capacities: dict[str, int], seat: int, seats: int) -> dict[str, int]:
    """Like dealing cards: each replica's remainder starts at the seat where the last one ended."""
    shares, dealt = {}, 0
    for url, capacity in capacities.items():
        each, remainder = divmod(capacity, seats)
        if share := each + ((seat - dealt) % seats < remainder):
            shares[url] = share
        dealt += remainder
    return shares
