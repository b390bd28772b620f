"""Finds out whether a server that capq does not know has files and batches of its own."""

from __future__ import annotations

import asyncio
import math
from time import monotonic

from capq.admission.batch_routes import ROUTES
from capq.frontend.exchange import Services
from capq.frontend.upstream.calls import call
from capq.protocol.enums import ReplicaState
from capq.protocol.messages import PoolRoute

TIMEOUT_S = 3.0
ASK_AGAIN_S = 10.0


class ApiSurvey:
    """Asks one replica for each pool, and only once a client wants the API. It takes only 404 for a no."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._found: dict[str, tuple[bool | None, float]] = {}  # By pool, with the time until which it holds.

    def may_have_it(self, pool: PoolRoute, urls: list[str]) -> bool | None:
        found, until = self._found.get(pool.name, (None, -math.inf))
        if monotonic() < until:
            return found
        infos = self._services.admission.driver.session.routes.replicas
        url = next((each for each in urls if infos[each].state is ReplicaState.UP), urls[0])
        self._found[pool.name] = None, math.inf
        self._services.admission.start_task(self._ask(pool, url))
        return None

    async def _ask(self, pool: PoolRoute, url: str) -> None:
        statuses = {0}
        try:
            if replica := self._services.replicas.get(url, pool):
                calls = (call(replica, b"GET", route.encode(), [], b"", TIMEOUT_S) for route in ROUTES)
                statuses = {reply.status for reply in await asyncio.gather(*calls)}
        finally:
            is_sure = all(0 < status < 500 for status in statuses)
            self._found[pool.name] = statuses != {404}, math.inf if is_sure else monotonic() + ASK_AGAIN_S
            self._services.admission.routes_changed()
