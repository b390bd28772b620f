"""The request router. Ray makes one for each handle, in the caller's process."""

from __future__ import annotations

import asyncio
import dataclasses
import itertools
import os
import time
import weakref
from typing import Any, cast

from ray.serve._private.request_router.pow_2_router import PowerOfTwoChoicesRequestRouter
from ray.serve.request_router import PendingRequest, ReplicaID, RunningReplica

from capq.net.addresses import BROKER_PORT, broker_addresses
from capq.net.tls import broker_files
from capq.protocol.enums import RefusalReason
from capq.protocol.messages import Acquire
from capq.ray.broker_session import BrokerSession
from capq.ray.granted import GrantedReplica
from capq.ray.hints import Preferences, describe, url_of
from capq.ray.registration import Registration
from capq.session.leases import OwnLease

AVOID_S = 0.5  # how long a request waits for other replicas before it considers an avoided one again


class CapqRouter(PowerOfTwoChoicesRequestRouter):
    """Sends each request to the replica that a capq broker grants it.

    Name it as the `request_router_class` of a deployment's `RequestRouterConfig`.
    """

    def initialize_state(  # type: ignore[override]
        self,
        *,
        broker: str | None = None,
        pool: str | None = None,
        pool_settings: dict[str, Any] | None = None,
        max_fault_retries: int = 3,
    ) -> None:
        """Takes `request_router_kwargs`. Ray displays those, so the secret comes from CAPQ_TOKEN instead."""
        registration = Registration(
            pool or f"{self._deployment_id.app_name}/{self._deployment_id.name}", pool_settings or {}
        )
        self._broker = BrokerSession(
            broker_addresses(broker or os.environ.get("CAPQ_BROKER") or str(BROKER_PORT)),
            os.environ.get("CAPQ_TOKEN", "").strip(),
            broker_files(os.environ),
            registration,
            grace_s=sum(map(self._compute_backoff_s, range(max_fault_retries))),
        )
        self._by_url: dict[str, RunningReplica] = {}
        self._preferences = self._preferences_now()
        # The replicas that each request was sent to. The key is the request's future, as ids are not unique.
        self._tried: weakref.WeakKeyDictionary[object, list[str]] = weakref.WeakKeyDictionary()
        weakref.finalize(self, self._broker.close).atexit = False  # Ray never tells a router to stop.

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        self._replicas_changed()

    def on_replica_actor_died(self, replica_id: ReplicaID) -> None:
        super().on_replica_actor_died(replica_id)
        self._replicas_changed()

    def _replicas_changed(self) -> None:
        self._by_url = {url_of(replica): replica for replica in self.curr_replicas.values()}
        self._preferences = self._preferences_now()
        self._broker.registration.set({url: each.max_ongoing_requests for url, each in self._by_url.items()})

    def _preferences_now(self) -> Preferences:
        return Preferences(
            list(self.curr_replicas.values()),
            node=self._self_node_id if self._prefer_local_node_routing else None,
            zone=self._self_availability_zone if self._prefer_local_az_routing else None,
        )

    async def _choose_replica_for_request(
        self, pending_request: PendingRequest, *, is_retry: bool = False
    ) -> RunningReplica:
        """Chooses a replica. Ray calls this again if that replica rejects the request or is dead."""
        tried = self._tried.setdefault(pending_request.future, [])
        if len(tried) >= max(1, len(self._by_url)):  # The broker sees room that the replicas do not have.
            await self._backoff(len(tried) - len(self._by_url))
        acquire = describe(pending_request, self._broker.registration.pool)
        avoid = tuple(tried[-1:]) if len(self._by_url) > 1 else ()
        lease = None
        while lease is None:
            if self._broker.away.is_set():
                lease = await self._choose_alone(pending_request, acquire)
            else:
                lease = await self._ask_broker(pending_request, acquire, avoid)
        tried.append(lease.replica)
        return cast(RunningReplica, GrantedReplica(self._by_url[lease.replica], lease, self._broker))

    async def _ask_broker(
        self, request: PendingRequest, acquire: Acquire, avoid: tuple[str, ...]
    ) -> OwnLease | None:
        """Gets a lease on a replica that this router knows. Returns None if the broker goes away first."""
        since = request.created_at
        refusals = itertools.count()
        while not self._broker.away.is_set():
            acquire.prefer = self._preferences.for_model(request.metadata.multiplexed_model_id)
            acquire.exclude, acquire.waited_s = avoid, max(0.0, time.time() - since)
            lease = await self._broker.acquire(acquire, AVOID_S if avoid else None)
            if lease.replica in self._by_url:
                self._record_queue_wait_time(request)
                return lease
            self._broker.release(lease)
            # Another router may have heard of a new replica before this one.
            avoid = (*avoid, lease.replica) if lease.replica else ()
            if lease.refusal:  # A refusal is retried, since only Ray's caller sets deadlines.
                if lease.refusal.reason is RefusalReason.QUEUE_TIMEOUT:
                    since = time.time()
                await self._backoff(next(refusals))
        return None

    async def _choose_alone(self, request: PendingRequest, acquire: Acquire) -> OwnLease | None:
        """Chooses by Ray's power of two choices. Returns None if the broker comes back first.

        Ray's waiters poll for room, so they would starve once a broker hands out each slot as it frees.
        """
        attempt = dataclasses.replace(request, future=asyncio.Future())
        choice = asyncio.create_task(super()._choose_replica_for_request(attempt))
        back = asyncio.create_task(self._broker.present.wait())
        try:
            await asyncio.wait([choice, back], return_when=asyncio.FIRST_COMPLETED)
            if choice.done() and (url := url_of(choice.result())) in self._by_url:
                return self._broker.declare(acquire, url)
            return None
        finally:
            choice.cancel()
            back.cancel()
