"""When a request may move to another replica. None does once its client has seen a byte."""

from __future__ import annotations

from enum import Enum

from capq.client.routes import RouteTable
from capq.protocol.messages import Acquire, Outcome, PoolRoute

RESERVE = 100.0


class Failure(Enum):
    """The values are those of a pool's `retry_on`."""

    UNREACHABLE = "unreachable"  # the replica saw nothing
    REFUSED = "refused"  # it said that it did no work
    DIED = "died"  # it may have done some

    @property
    def outcome(self) -> Outcome:
        return Outcome.FAILED if self is Failure.DIED else Outcome[self.name]


class Retries:
    """The budget keeps retries from multiplying the load on a fleet that is in trouble."""

    def __init__(self, routes: RouteTable) -> None:
        self._routes = routes
        self.debts: dict[str, float] = {}  # by pool: how far its reserve is drawn down

    def earn(self, pool: PoolRoute) -> None:
        if (debt := self.debts.pop(pool.name, 0.0) - pool.retry_budget) > 0:
            self.debts[pool.name] = debt

    def allow(self, pool: PoolRoute, acquire: Acquire, tried: tuple[str, ...], failure: Failure) -> bool:
        """Charges the budget if it says yes."""
        current = self._routes.pools.get(pool.name)
        if current is None or acquire.replica or len(tried) > pool.retries:
            return False
        if acquire.pin and failure is not Failure.UNREACHABLE:
            return False  # its own answer says more than ours could
        if failure.value not in pool.retry_on or pool.fallback in tried:
            return False
        has_other = any(url not in tried for url in self._routes.up(current, acquire.model))
        if not has_other and not (pool.fallback and failure is Failure.UNREACHABLE):
            return False
        if failure is not Failure.UNREACHABLE:
            if (debt := self.debts.get(pool.name, 0.0) + 1) > RESERVE:
                return False
            self.debts[pool.name] = debt
        return True
