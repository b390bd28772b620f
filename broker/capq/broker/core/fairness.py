"""Whose turn it is in a pool: the tenant that has had the least work for its weight.

Work is uncached input once and output twice, as in DLPM (arXiv 2501.14312). A tenant's position is its work
over its weight. One that returns from idleness starts at the front, with no credit for the time away.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from capq.broker.core.tenants import Account, Charge

OUTPUT_WEIGHT = 2
LEAST_WORK = 1.0  # so that a pool of plain services is shared by requests, and every grant moves a tenant on


@dataclass(slots=True)
class Turn:
    position: float = 0.0
    start: float = 0.0  # where it stood before its last grant
    correction: float = 0.0  # from settled charges; it goes into the next ones, so that no position falls
    waiting: int = 0


class Turns:
    def __init__(self) -> None:
        self._turns: WeakKeyDictionary[Account, Turn] = WeakKeyDictionary()
        self._furthest = 0.0  # of all starts
        self._waiting = 0

    def of(self, account: Account) -> Turn:
        return self._turns.get(account) or self._turns.setdefault(account, Turn())

    def arrived(self, account: Account, rivals: Iterable[Turn]) -> None:
        """`rivals` wait for the same replicas. Tenants of other models may stand anywhere."""
        turn = self.of(account)
        if not turn.waiting:
            self._rejoin(turn, account.settings.weight, list(rivals))
        turn.waiting += 1
        self._waiting += 1

    def passed_through(self, account: Account) -> None:
        """It is granted on arrival, while nobody waits."""
        self._rejoin(self.of(account), account.settings.weight, [])

    def left(self, account: Account) -> None:
        self.of(account).waiting -= 1
        self._waiting -= 1

    def granted(self, charge: Charge) -> None:
        turn = self.of(charge.account)
        charge.work_counted, charge.had_rivals = work(charge), self._waiting > turn.waiting
        owed = charge.work_counted + turn.correction
        paid = max(LEAST_WORK, owed)
        turn.start, turn.correction = turn.position, owed - paid
        turn.position += paid / charge.account.settings.weight
        self._furthest = max(self._furthest, turn.start)

    def settled(self, charge: Charge) -> None:
        """An estimate that no rival waited for cost a flood no turn, so it earns none back."""
        turn = self.of(charge.account)
        if charge.had_rivals or not turn.waiting:
            turn.correction += work(charge) - charge.work_counted

    def _rejoin(self, turn: Turn, weight: float, rivals: list[Turn]) -> None:
        """No earlier than the last grant, and no later than its own last charge after the next in line."""
        next_up = min((rival.position for rival in rivals), default=math.inf)
        front = min(next_up, max((rival.start for rival in rivals), default=self._furthest))
        end = turn.position + turn.correction / weight
        turn.position = max(front, min(end, next_up + end - turn.start))
        turn.start, turn.correction = front, 0.0


def work(charge: Charge) -> float:
    uncached = charge.prompt_tokens * (1 - charge.cached_share)
    return max(LEAST_WORK, uncached + OUTPUT_WEIGHT * charge.output_tokens)
