"""Carries a session over gRPC."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress

import anyio
import grpc

from capq.client.driver import BrokerUnavailable, Receive, Send, TurnedAway
from capq.client.leader import find_leader
from capq.protocol import codec
from capq.protocol.channels import SERVICE, Endpoint, connect_failure, token_metadata
from capq.protocol.closing import closing
from capq.protocol.messages import FrontendMessage
from capq.protocol.outbox import Outbox
from capq.protocol.tls import TlsFiles

_NO_CAUSE = (grpc.StatusCode.OK, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL)  # a write that failed
_REFUSALS = (
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.FAILED_PRECONDITION,
)
_NO_TLS = TlsFiles()


class GrpcTransport:
    """Each stream looks for the leader anew, on new channels: after silence the old socket may be dead."""

    def __init__(self, addresses: Sequence[str], token: str | None, tls: TlsFiles = _NO_TLS) -> None:
        self._addresses = addresses
        self._tls = tls
        self._metadata = token_metadata(token)

    async def __call__(self, opened: Callable[[Send], Receive]) -> None:
        await self.carry(await self.leader(), opened)

    async def leader(self) -> Endpoint:
        return await find_leader(self._addresses, self._tls)

    async def carry(self, broker: Endpoint, opened: Callable[[Send], Receive]) -> None:
        try:
            channel = broker.channel(grpc.aio, self._tls)
        except OSError as error:
            raise BrokerUnavailable(f"the TLS files for it cannot be read: {error}") from None
        async with closing(channel):
            call: grpc.aio.StreamStreamCall[bytes, bytes]
            call = channel.stream_stream(f"/{SERVICE}/Session")(metadata=self._metadata)
            outbox = Outbox(codec.to_broker)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_write, outbox, call)
                await _read(call, opened(outbox.put))
                tasks.cancel_scope.cancel()
            if await call.code() not in _NO_CAUSE:
                kind = TurnedAway if await call.code() in _REFUSALS else BrokerUnavailable
                raise kind(f"{broker.name} said: {connect_failure(await call.details())}")


async def _read(call: grpc.aio.StreamStreamCall[bytes, bytes], receive: Receive) -> None:
    with suppress(grpc.aio.AioRpcError):
        async for data in call:
            receive(codec.to_frontend.decode(data))


async def _write(outbox: Outbox[FrontendMessage], call: grpc.aio.StreamStreamCall[bytes, bytes]) -> None:
    with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # the reader sees the end too
        await outbox.drain_into(call.write)
