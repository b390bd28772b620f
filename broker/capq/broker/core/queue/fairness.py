"""Says whose turn it is in a pool: that of the tenant which has had the least work for its weight.

Work is uncached input once and output twice, as in DLPM (arXiv 2501.14312). A tenant's position is its work
over its weight. One that returns from idleness starts at the front, with no credit for the time away.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final

from capq.broker.core.tenants.accounts import Account, Charge

OUTPUT_WEIGHT: Final = 2
MIN_WORK: Final = 1.0  # Every grant moves a tenant on, so a pool of plain services is shared by requests.


@dataclass(slots=True)
class TenantStanding:
    """Where one tenant stands in one pool's order."""

    position: float = 0.0
    start: float = 0.0  # Its position before its last grant.
    correction: float = 0.0  # From settled charges. It goes into the next ones, so that no position falls.
    waiting: int = 0


class Fairness:
    """Keeps the standing of each tenant in one pool."""

    def __init__(self) -> None:
        self._standings: dict[str, TenantStanding] = {}
        self._furthest_start = 0.0
        self._waiting = 0

    def of(self, account: Account) -> TenantStanding:
        return self._standings.get(account.name) or self._standings.setdefault(account.name, TenantStanding())

    def arrived(self, account: Account, rivals: Iterable[TenantStanding]) -> None:
        """Notes a waiter. `rivals` wait for the same replicas; tenants of other models may stand anywhere."""
        standing = self.of(account)
        if not standing.waiting:
            self._rejoin(standing, account.settings.weight, list(rivals))
        standing.waiting += 1
        self._waiting += 1

    def passed_through(self, account: Account) -> None:
        """Notes a request that is granted on arrival, while nobody waits."""
        self._rejoin(self.of(account), account.settings.weight, [])

    def left(self, account: Account) -> None:
        self.of(account).waiting -= 1
        self._waiting -= 1

    def granted(self, charge: Charge) -> None:
        standing = self.of(charge.account)
        charge.work_counted, charge.had_rivals = work(charge), self._waiting > standing.waiting
        owed = charge.work_counted + standing.correction
        paid = max(MIN_WORK, owed)
        standing.start, standing.correction = standing.position, owed - paid
        standing.position += paid / charge.account.settings.weight
        self._furthest_start = max(self._furthest_start, standing.start)

    def settled(self, charge: Charge) -> None:
        """Corrects a tenant's position by the difference between a request's estimate and its real work.

        While a tenant floods the pool alone, too high an estimate lets no other tenant pass. So it gets no
        credit for that, which it could spend when another tenant comes.
        """
        standing = self.of(charge.account)
        if charge.had_rivals or not standing.waiting:
            standing.correction += work(charge) - charge.work_counted

    def _rejoin(self, standing: TenantStanding, weight: float, rivals: list[TenantStanding]) -> None:
        """Places a tenant that had no waiter.

        It stands no earlier than the latest grant did, so that idleness earns no credit. It stands no further
        behind the next rival than its own last request was worth, so that an old debt is forgotten.
        """
        next_up = min(rival.position for rival in rivals) if rivals else math.inf
        front = min(next_up, max(rival.start for rival in rivals) if rivals else self._furthest_start)
        end = standing.position + standing.correction / weight
        standing.position = max(front, min(end, next_up + end - standing.start))
        standing.start, standing.correction = front, 0.0


def work(charge: Charge) -> float:
    uncached = charge.prompt_tokens * (1 - charge.cached_share)
    return max(MIN_WORK, uncached + OUTPUT_WEIGHT * charge.output_tokens)
