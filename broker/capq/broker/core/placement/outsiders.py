"""Adds up the conversations of one pool that wait in line for a place in the caches."""

from __future__ import annotations

from collections.abc import Hashable


class Outsiders:
    """Keeps their number and the bytes of their prompts, in all and for each tenant."""

    def __init__(self) -> None:
        self.size = 0
        self.joins = 0  # Ever.
        self.arrivals: dict[Hashable, float] = {}  # When each arrived, in the order in which they joined.
        self._sizes: dict[str, int] = {}
        self._weights: dict[str, float] = {}
        self._total_weight = 0.0
        # The bytes that got a place since the line formed, over the weight.
        self._placed: dict[str, float] = {}
        self._least_placed = 0.0  # Among the tenants in line.

    def add(self, key: Hashable, arrived_at: float, size: int, tenant: str, weight: float) -> None:
        self.arrivals[key] = arrived_at
        self.size += size
        self.joins += 1
        if tenant not in self._sizes:
            self._sizes[tenant], self._weights[tenant] = 0, weight
            self._placed[tenant] = max(self._placed.get(tenant, 0.0), self._least_placed)
            self._count_again()
        self._sizes[tenant] += size

    def remove(self, key: Hashable, size: int, tenant: str) -> None:
        del self.arrivals[key]
        self.size -= size
        self._sizes[tenant] -= size
        if not self._sizes[tenant]:
            del self._sizes[tenant], self._weights[tenant]
            self._count_again()

    def placed(self, size: int, tenant: str, weight: float) -> None:
        """Notes that a conversation has got a place, whether or not it waited in line."""
        if self.size:
            self._placed[tenant] = max(self._placed.get(tenant, 0.0), self._least_placed) + size / weight
            self._count_again()

    def lead(self, tenant: str, weight: float) -> float:
        """Gives the bytes of places by which a tenant is ahead of the one in line that has had the least."""
        return (self._placed.get(tenant, 0.0) - self._least_placed) * weight

    def crowding(self, tenant: str) -> float:
        """Gives a tenant's share of the line, over its share of the weights there. It is 1 until it joins."""
        if tenant not in self._sizes:
            return 1.0
        return self._sizes[tenant] / self.size * self._total_weight / self._weights[tenant]

    def longest_wait_s(self, now: float) -> float:
        return now - next(iter(self.arrivals.values())) if self.arrivals else 0.0

    def _count_again(self) -> None:
        self._total_weight = sum(self._weights.values())
        self._least_placed = min([self._placed[tenant] for tenant in self._sizes], default=0.0)
        if not self._sizes:
            self._placed.clear()
