"""A broker as its gRPC callers see it."""

import asyncio

import grpc
from google.protobuf.message_factory import GetMessageClass

from capq.net.brokers import MAX_MESSAGE_BYTES
from capq.v1 import broker_pb2, broker_pb2_grpc, session_pb2
from testbed.waiting import PATIENCE_S, eventually

CLIENT_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.use_local_subchannel_pool", 1),  # A new channel must not inherit the old one's back-off.
]


def request_for(method, **fields):
    described = broker_pb2.DESCRIPTOR.services_by_name["BrokerService"].methods_by_name[method]
    return GetMessageClass(described.input_type)(**fields)


class Broker:
    """Calls a running broker. `process` is `capq broker`, or the `capq serve` that embeds it."""

    def __init__(self, process, address, token=None):
        self.process = process
        self.address = address
        self.token = token

    async def call(self, method, **fields):
        """Makes a unary call: `await broker.call("SetReplica", url=url, capacity=2)`."""
        request = request_for(method, **fields)
        metadata = [("authorization", f"Bearer {self.token}")] if self.token else []

        # In a thread, since grpc.aio cannot move between the event loops of successive tests.
        def call():
            with grpc.insecure_channel(self.address, CLIENT_OPTIONS) as channel:
                stub = broker_pb2_grpc.BrokerServiceStub(channel)
                return getattr(stub, method)(request, timeout=PATIENCE_S, metadata=metadata)

        return await asyncio.to_thread(call)

    async def status(self):
        return await self.call("GetStatus")

    async def pool(self, name=None):
        """The status of the named pool, or of the only one."""
        (pool,) = (pool for pool in (await self.status()).pools if name in (None, pool.name))
        return pool

    async def replicas(self):
        """Each replica's status, by URL."""
        return {each.url: each for pool in (await self.status()).pools for each in pool.replicas}

    async def replica(self, replica):
        return (await self.replicas())[replica.url]

    async def state_of(self, replica):
        """`UP`, `DOWN`, `EJECTED` and so on; None for a replica that the broker does not list."""
        status = (await self.replicas()).get(replica.url)
        return status and session_pb2.ReplicaState.Name(status.state).removeprefix("REPLICA_STATE_")

    async def counts(self):
        status = await self.status()
        return {
            "in_flight": sum(pool.in_flight for pool in status.pools),
            "waiting": sum(pool.waiting for pool in status.pools),
            "grants": sum(pool.grants for pool in status.pools),
            "sessions": status.sessions,
            "recovering": status.recovering,
        }

    async def until(self, **wanted):
        """Waits for some of `counts`: `await broker.until(in_flight=2, waiting=1)`."""
        __tracebackhide__ = True

        async def seen():
            return {name: count for name, count in (await self.counts()).items() if name in wanted}

        await eventually(seen, equals=wanted)

    async def until_state(self, replica, state):
        __tracebackhide__ = True
        await eventually(lambda: self.state_of(replica), equals=state)
