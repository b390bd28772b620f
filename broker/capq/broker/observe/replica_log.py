"""Logs each change of a replica's state or capacity, once."""

from __future__ import annotations

import logging

from capq.broker.core import ReplicaView
from capq.protocol.enums import ReplicaState
from capq.protocol.messages import LOST_STATES

LEARNED_STEP = 0.4

log = logging.getLogger(__name__)


class ReplicaLog:
    def __init__(self) -> None:
        self._logged: dict[str, tuple[ReplicaState, int]] = {}

    def changed(self, replica: ReplicaView) -> None:
        state, url, capacity = replica.state, replica.url, replica.capacity
        if not (replica.pools or replica.in_flight):
            log.info("Replica %s is removed", url)
            self._logged.pop(url, None)
            return
        if state is ReplicaState.STARTING or not _is_news(replica, *self._logged.get(url, (None, 0))):
            return
        self._logged[url] = state, replica.learned_slots or capacity
        if state is ReplicaState.UP:
            engine = f"{replica.facts.engine}, " if replica.facts.engine else ""
            log.info("Replica %s is up: %scapacity %d (%s)", url, engine, capacity, replica.capacity_source)
        elif state in LOST_STATES:
            log.warning("Replica %s is %s: %s", url, state.name.lower(), replica.detail)
        else:
            log.info("Replica %s is %s", url, state.name.lower())


def _is_news(replica: ReplicaView, state: ReplicaState | None, slots: int) -> bool:
    """Says whether a replica differs from what was logged. Learned slots must differ by much."""
    step = 1 + LEARNED_STEP * slots if replica.learned_slots else 0
    return replica.state is not state or abs((replica.learned_slots or replica.capacity) - slots) > step
