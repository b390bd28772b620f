"""Keeps a deployment's pool at the broker equal to the replicas that this router knows.

Every router of a deployment does so, and the last to write wins. All routers follow one controller, so they
disagree only briefly.
"""

from __future__ import annotations

import asyncio
import json
from typing import Any

from capq.net.brokers import BrokerAddress, secret_metadata
from capq.net.grpc_connection import CallFailed, call
from capq.net.tls import TlsFiles
from capq.session.connector import BrokerUnavailable
from capq.v1.broker_pb2 import SetPoolRequest

CALL_S = 3.0
SETTINGS = {
    "protocol": "none",
    "when_down": "wait",
    "health": {"slow_start": 0},  # Ray publishes a replica only once it is ready.
}


class Registration:
    def __init__(self, pool: str, settings: dict[str, Any]) -> None:
        self.pool = pool
        self.capacities: dict[str, int] | None = None  # by URL; None until the controller's first update
        self.is_due = asyncio.Event()
        self._settings = SETTINGS | settings
        self._lock = asyncio.Lock()

    def set(self, capacities: dict[str, int]) -> None:
        if capacities != self.capacities:
            self.capacities = capacities
            self.is_due.set()

    async def send(self, broker: BrokerAddress, secret: str, tls: TlsFiles) -> None:
        async with self._lock:
            self.is_due.clear()
            request, metadata = self._request().SerializeToString(), secret_metadata(secret)
            try:
                async for _ in call(broker, tls, "SetPool", request, metadata, CALL_S):
                    pass
            except CallFailed as error:
                raise BrokerUnavailable(f"{broker.name} did not take pool {self.pool!r}: {error}") from None

    def _request(self) -> SetPoolRequest:
        settings = dict(self._settings)
        if self.capacities is not None:
            settings["replicas"] = [{"url": url, "capacity": slots} for url, slots in self.capacities.items()]
        return SetPoolRequest(name=self.pool, settings_json=json.dumps(settings))
