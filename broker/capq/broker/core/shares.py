"""Deals each replica's capacity among the workers, for use while they cannot reach the broker.

A worker is taken to hold the larger of its old and new share until it has answered. It is dealt only
what nobody else may still hold, so the shares in use never sum to more than the capacity. That goes for
keeping a share too: one that a worker brings back after it expired may have been dealt to another.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from capq.broker.core.ledger import Outgoing, Replica, Session
from capq.protocol.messages import ReplicaState, Shares


@dataclass(slots=True)
class _Hand:
    may_hold: dict[str, int]
    dealt: Shares | None = None


class Dealer:
    def __init__(self, outgoing: Outgoing) -> None:
        self.is_stale = False
        self._outgoing = outgoing
        self._hands: dict[Session, _Hand] = {}
        self._version = 0

    def join(self, session: Session, held: dict[str, int]) -> None:
        self._hands[session] = _Hand(held)
        self.is_stale = True

    def leave(self, session: Session) -> None:
        if self._hands.pop(session, None):
            self.is_stale = True

    def answered(self, session: Session, version: int) -> None:
        hand = self._hands.get(session)
        if hand and hand.dealt and hand.dealt.version == version and hand.may_hold != hand.dealt.tokens:
            hand.may_hold = hand.dealt.tokens
            self.is_stale = True

    def deal(self, replicas: Iterable[Replica]) -> None:
        self.is_stale = False
        self._version += 1
        capacities = {replica.url: _capacity_to_share(replica) for replica in replicas}
        unclaimed = Counter(capacities)
        for hand in self._hands.values():
            unclaimed.subtract(hand.may_hold)
        for seat, (session, hand) in enumerate(self._hands.items()):
            if not session.link:
                continue
            tokens = {}
            for url, fair in _fair_shares(capacities, seat, len(self._hands)):
                held = hand.may_hold.get(url, 0)
                if (share := min(fair, held + unclaimed[url])) > 0:
                    tokens[url] = share
                    unclaimed[url] -= max(0, share - held)
            if hand.dealt is None or hand.dealt.tokens != tokens:
                raised = {url: share for url, share in tokens.items() if share > hand.may_hold.get(url, 0)}
                hand.dealt, hand.may_hold = Shares(self._version, tokens), hand.may_hold | raised
                self._outgoing.send(session, hand.dealt)


def _capacity_to_share(replica: Replica) -> int:
    """Before its first answer, a replica's capacity may be a mere default."""
    is_known = replica.configured_capacity or replica.health.was_ever_up
    return replica.capacity if is_known and replica.state is not ReplicaState.DRAINED else 0


def _fair_shares(capacities: dict[str, int], seat: int, seats: int) -> Iterable[tuple[str, int]]:
    """Like dealing cards: each replica's remainder starts at the seat where the last one ended."""
    dealt = 0
    for url, capacity in capacities.items():
        each, remainder = divmod(capacity, seats)
        yield url, each + ((seat - dealt) % seats < remainder)
        dealt += remainder
