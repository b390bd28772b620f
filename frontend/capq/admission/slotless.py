"""Bounds the requests that take no slot: those on free routes, and those that go to a fallback.

No capacity holds them back, and each needs a connection to its server. Over HTTP/2 one client could so use up
all the descriptors of a worker.
"""

from __future__ import annotations

import math
from typing import Final

from capq.apis.errors import HttpError
from capq.protocol.messages import Acquire, TenantInfo

# A tenant with a low `max_concurrent` must still be able to follow and cancel its jobs.
MIN_FREE_REQUESTS: Final = 16


class SlotlessRequests:
    """Counts those that are open in one worker. A tenant may have no more than it leaves for the others."""

    def __init__(self) -> None:
        self.room: float = math.inf  # For all of them together. The worker keeps it up to date.
        self._total = 0
        self._open: dict[str, int] = {}  # By tenant.

    def admit(self, tenant: TenantInfo, acquire: Acquire) -> HttpError | None:
        """Counts one more request, or gives the error that says why it may not open."""
        own, left = self._open.get(tenant.name, 0), self.room - self._total
        if not tenant.name and left <= 0:
            cause = f"{own} requests that take no slot are open, and the limit on open files allows no more"
            return HttpError(503, "open_files", cause)
        # The broker holds requests for a fallback to `max_concurrent`, and never hears of the free ones.
        is_limited = acquire.tokenless and tenant.max_concurrent > 0
        most = min(left, max(tenant.max_concurrent, MIN_FREE_REQUESTS)) if is_limited else left
        if tenant.name and own >= most:
            cause = f"tenant {tenant.name!r} has {own} requests open that take no slot, which is its limit"
            return HttpError(429, "rate_limited", cause)
        self._total += 1
        self._open[tenant.name] = own + 1
        return None

    def closed(self, tenant: str) -> None:
        self._total -= 1
        if others := self._open.pop(tenant) - 1:
            self._open[tenant] = others
