"""Finds out whether a server has files and batches of its own.

No engine that capq knows has them, but a router in front of one may, and looks like that engine.
"""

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
NO_SUCH_ROUTE = "/v1/capq-has-no-such-route"  # Some servers give one answer for every path.


class ApiSurvey:
    """Asks one replica for each pool, and only once a client wants the API."""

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
        statuses, is_known = [0], False
        try:
            if replica := self._services.replicas.get(url, pool):
                is_known = bool(replica.engine.name)
                paths = (NO_SUCH_ROUTE, *ROUTES)
                calls = (call(replica, b"GET", path.encode(), [], b"", TIMEOUT_S) for path in paths)
                statuses = [reply.status for reply in await asyncio.gather(*calls)]
        finally:
            is_sure, others = all(0 < status < 500 for status in statuses), set(statuses[1:])
            has_it = is_sure and bool(others - {404, statuses[0]}) if is_known else others != {404}
            self._found[pool.name] = has_it, math.inf if is_sure else monotonic() + ASK_AGAIN_S
            self._services.admission.routes_changed()
