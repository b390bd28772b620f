"""Logs each change of a replica's state or capacity, once."""

from __future__ import annotations

import logging

from capq.broker.core import ReplicaView
from capq.protocol.messages import ReplicaState

log = logging.getLogger(__name__)


class ReplicaLog:
    def __init__(self) -> None:
        self._logged: dict[str, tuple[ReplicaState, int]] = {}

    def changed(self, replica: ReplicaView) -> None:
        state, url, capacity = replica.state, replica.url, replica.capacity
        if self._logged.get(url) == (state, capacity) or state is ReplicaState.STARTING:
            return
        self._logged[url] = state, capacity
        if state is ReplicaState.UP:
            engine = f"{replica.facts.engine}, " if replica.facts.engine else ""
            log.info("Replica %s is up: %scapacity %d (%s)", url, engine, capacity, replica.capacity_source)
        elif state in (ReplicaState.DOWN, ReplicaState.EJECTED):
            log.warning("Replica %s is %s: %s", url, state.name.lower(), replica.detail)
        elif replica.pools or replica.in_flight:
            log.info("Replica %s is %s", url, state.name.lower())
        else:
            log.info("Replica %s is removed", url)
            del self._logged[url]
