"""The waiters that only their tenants' reservations keep from a slot."""

from __future__ import annotations

from itertools import islice
from typing import Final

from capq.broker.core.ledger import LeaseRecord
from capq.broker.core.queue.lanes import Waiter
from capq.limits.budgets import Budget

LOOKAHEAD: Final = 8


class AwaitingBudget:
    """Brings parked waiters back one by one, since a freed reservation seldom has room for many."""

    def __init__(self) -> None:
        self.by_budget: dict[Budget, dict[LeaseRecord, Waiter]] = {}

    def add(self, budget: Budget, waiter: Waiter) -> None:
        self.by_budget.setdefault(budget, {})[waiter.lease] = waiter

    def pass_on(self, budget: Budget, lease: LeaseRecord) -> LeaseRecord | None:
        """Unparks a budget's next waiter, now that a lease has stopped waiting or has ended."""
        waiters = self.by_budget.get(budget, {})
        waiters.pop(lease, None)
        if not waiters:
            self.by_budget.pop(budget, None)
        for waiter in islice(waiters.values(), LOOKAHEAD):
            if waiter in waiter.lane.parked:
                waiter.lane.unpark(waiter)
                return waiter.lease
        return None
