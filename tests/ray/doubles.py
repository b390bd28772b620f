"""What Ray puts around a router: replicas that enforce their own cap, and the loop that calls them.

test_cluster.py runs the router inside the real ones.
"""

import asyncio

from ray.serve._private.common import (
    DeploymentHandleSource,
    DeploymentID,
    ReplicaQueueLengthInfo,
    RequestMetadata,
)
from ray.serve.request_router import PendingRequest, ReplicaID

from capq.ray import CapqRouter

DEPLOYMENT = DeploymentID("Model", "app")


class Replica:
    def __init__(self, name, slots=1, *, node="far", zone="far", models=()):
        self.replica_id = ReplicaID(name, DEPLOYMENT)
        self.url = f"ray://{name}"
        self.max_ongoing_requests = slots
        self.node_id, self.availability_zone, self.multiplexed_model_ids = node, zone, set(models)
        self.open = []
        self.taken_by_others = 0
        self.rejections = 0

    def __repr__(self):
        return self.url

    async def get_queue_len(self, *, deadline_s):
        return len(self.open) + self.taken_by_others

    def try_send_request(self, pr, with_rejection):
        call = Call(self, accepted=len(self.open) + self.taken_by_others < self.max_ongoing_requests)
        if call.accepted:
            self.open.append(call)
        else:
            self.rejections += 1
            call.end()
        return call


class Call:
    def __init__(self, replica, accepted):
        self.replica, self.accepted = replica, accepted
        self._done = asyncio.Future()

    async def get_rejection_response(self):
        await asyncio.sleep(0)  # so that a rejected call ends before its verdict is read, as it may in Ray
        return ReplicaQueueLengthInfo(self.accepted, len(self.replica.open))

    def add_done_callback(self, callback):
        self._done.add_done_callback(lambda done: callback(done.result()))

    def end(self, value=None):
        if self in self.replica.open:
            self.replica.open.remove(self)
        self._done.set_result(value)


class Handle:
    """One caller's router. It prefers the node and the zone named `here`."""

    def __init__(self, replicas, **router_kwargs):
        self.router = CapqRouter(
            deployment_id=DEPLOYMENT,
            handle_source=DeploymentHandleSource.REPLICA,
            self_node_id="here",
            self_availability_zone="here",
            prefer_local_node_routing=True,
            prefer_local_az_routing=True,
        )
        self.router.initialize_state(**router_kwargs)
        self.router.update_replicas(replicas)

    def start(self, *args, **options):
        return asyncio.create_task(self.call(*args, **options))

    async def call(self, *args, model="", session="", **kwargs):
        """Returns the `Call` once a replica has accepted it. All calls share one id, as a fan-out's do."""
        metadata = RequestMetadata("id", "id", multiplexed_model_id=model, session_id=session)
        request = PendingRequest(list(args), kwargs, metadata)
        is_retry = False
        while True:
            replica = await self.router._choose_replica_for_request(request, is_retry=is_retry)
            call = replica.try_send_request(request, with_rejection=True)
            if (await call.get_rejection_response()).accepted:
                return call
            is_retry = True
