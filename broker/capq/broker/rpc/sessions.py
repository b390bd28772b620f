"""The Session stream."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from time import monotonic
from typing import Any

import anyio
import grpc
from google.protobuf.message import DecodeError

from capq.broker.errors import RpcError
from capq.broker.pacer import Pacer
from capq.broker.rpc.batch_gap import BatchGap
from capq.broker.runtime import Runtime
from capq.protocol import codec
from capq.protocol.messages import BrokerMessage, FrontendMessage, Hello
from capq.protocol.outbox import Outbox

MAX_GAP_IN_BEATS = 0.25  # A beat and its answer may each wait for a gap.

Context = grpc.aio.ServicerContext[bytes, bytes]


class SessionMethods:
    def __init__(self, runtime: Runtime, *, admits_frontends: bool, beat_s: float) -> None:
        self._runtime = runtime
        # A broker without a recovery window admits only its own workers, which use the Unix socket.
        self._admits_frontends = admits_frontends
        self._hellos = Pacer(3)  # All frontends may connect at once, each declaring hundreds of leases.
        self._gap = BatchGap(MAX_GAP_IN_BEATS * beat_s)

    async def Session(self, _: object, context: Context) -> None:
        messages = await _read(context, self._hellos)
        if not messages:
            return
        if not isinstance(hello := messages[0], Hello):
            raise RpcError(grpc.StatusCode.INVALID_ARGUMENT, "a session starts with a Hello")
        if hello.frontend and not self._admits_frontends and not context.peer().startswith("unix"):
            cause = "this broker serves only its own frontend"
            fix = "start `capq serve` with --broker-host to share it"
            raise RpcError(grpc.StatusCode.FAILED_PRECONDITION, f"{cause}; {fix}")
        # If the first write sent the metadata and was cancelled, gRPC would resend it and log a traceback.
        with suppress(grpc.aio.BaseError):
            await context.send_initial_metadata(())
        outbox = Outbox(codec.to_frontend, packs=hello.protocol > 0)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._write, outbox, context)
            with self._runtime.link(outbox.put, tasks.cancel_scope.cancel) as link:
                # The end of the stream frees no lease, since a cancelled call looks like a normal end.
                while messages is not None:
                    self._note_arrival()
                    self._runtime.receive(link, messages)
                    messages = await _read(context)
            tasks.cancel_scope.cancel()
        if link.refusal:
            raise RpcError(grpc.StatusCode.FAILED_PRECONDITION, link.refusal)

    def _note_arrival(self) -> None:
        if self._gap.arrived(monotonic()):
            asyncio.get_running_loop().call_soon(lambda: self._gap.turn_ended(monotonic()))

    async def _write(self, outbox: Outbox[BrokerMessage], context: Context) -> None:
        async def write(batch: bytes) -> None:
            outbox.gap_s = self._gap.gap_s
            await context.write(codec.with_gap(batch, outbox.gap_s))

        with suppress(grpc.aio.BaseError):  # The reading side notices a broken stream too.
            await outbox.drain_into(write)


async def _read(context: Context, pacer: Pacer | None = None) -> list[FrontendMessage] | None:
    """Reads the next batch. Returns None at the end of the stream."""
    data: Any = await context.read()
    if pacer:
        await pacer.wait()
    try:
        return codec.to_broker.decode(data) if isinstance(data, bytes) else None
    except DecodeError:
        return None
