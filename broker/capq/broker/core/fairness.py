"""Whose turn it is in a pool: the tenant that has had the least work for its weight.

Work is uncached input once and output twice, as in DLPM (arXiv 2501.14312). A tenant's position is its work
over its weight. One that returns from idleness starts at the front, with no credit for the time away.
"""

from __future__ import annotations

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from capq.broker.core.tenants import Account, Charge

OUTPUT_WEIGHT = 2


@dataclass(slots=True)
class Turn:
    position: float = 0.0
    correction: float = 0.0  # from settled charges; it goes into the next ones, so that no position falls
    waiting: int = 0


class Turns:
    def __init__(self) -> None:
        self._turns: WeakKeyDictionary[Account, Turn] = WeakKeyDictionary()
        self._front = 0.0  # where the last granted tenant stood

    def of(self, account: Account) -> Turn:
        return self._turns.get(account) or self._turns.setdefault(account, Turn())

    def arrived(self, account: Account) -> None:
        turn = self.of(account)
        if not turn.waiting:
            turn.position = max(turn.position, self._front)
        turn.waiting += 1

    def left(self, account: Account) -> None:
        self.of(account).waiting -= 1

    def granted(self, charge: Charge) -> None:
        turn = self.of(charge.account)
        charge.work_counted = work(charge)
        owed = charge.work_counted + turn.correction
        self._front = turn.position
        turn.position += max(0.0, owed) / charge.account.settings.weight
        turn.correction = min(0.0, owed)

    def settled(self, charge: Charge) -> None:
        self.of(charge.account).correction += work(charge) - charge.work_counted


def work(charge: Charge) -> float:
    """At least 1, so that a pool of plain services is shared by requests."""
    return max(1.0, charge.prompt_tokens * (1 - charge.cached_share) + OUTPUT_WEIGHT * charge.output_tokens)
