"""The deployment of the cluster tests. Ray's workers import it."""

import asyncio
import uuid
from pathlib import Path

from ray import serve
from ray.serve.generated import serve_pb2


class Model:
    async def __call__(self, request):
        if model := serve.get_multiplexed_model_id():
            await self.load(model)
        gate = request.query_params.get("gate")
        return await self.hold(gate and Path(gate))

    async def Method1(self, message):
        return serve_pb2.UserDefinedResponse(greeting=f"hello, {message.name}")

    @serve.multiplexed
    async def load(self, model):
        return model

    async def hold(self, gate=None):
        """Waits until the file exists, and returns the replica's id."""
        if gate:
            gate.with_name(f"held-{uuid.uuid4()}").touch()
            while not gate.exists():
                await asyncio.sleep(0.02)
        return serve.get_replica_context().replica_id.unique_id

    async def stream(self, gate):
        yield "first"
        await self.hold(gate)
        yield "last"

    def fail(self):
        raise ZeroDivisionError
