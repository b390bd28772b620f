"""Carries a session over gRPC."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

import anyio
import grpc

from capq.net.channels import SERVICE, BrokerAddress, connect_failure, secret_metadata
from capq.net.closing import closing
from capq.net.leader import poll_brokers, rivalry
from capq.net.tls import TlsFiles
from capq.protocol import codec
from capq.protocol.messages import FrontendMessage
from capq.protocol.outbox import Outbox
from capq.session.driver import BrokerUnavailable, Receive, Send, TurnedAway

SEARCH_S = 3.0

log = logging.getLogger(__name__)

_NO_CAUSE = (grpc.StatusCode.OK, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL)  # a write that failed
_REFUSALS = (
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.FAILED_PRECONDITION,
)
_NO_TLS = TlsFiles()


class GrpcTransport:
    """Opens each stream to the current leader, on a new channel: after silence the old socket may be dead."""

    def __init__(self, addresses: Sequence[str], secret: str | None, tls: TlsFiles = _NO_TLS) -> None:
        self._addresses = addresses
        self._tls = tls
        self._metadata = secret_metadata(secret)
        self._rivals_check: asyncio.Task[None] | None = None
        self._last_warning = ""

    async def __call__(self, opened: Callable[[Send], Receive]) -> None:
        await self.carry(await self.leader(), opened)

    async def leader(self) -> BrokerAddress:
        """Finds the leader. Raises BrokerUnavailable if none can be reached, or none is elected soon."""
        poll = await poll_brokers(self._addresses, self._tls, SEARCH_S, awaits_election=True)
        if poll.leader is None:
            raise BrokerUnavailable(poll.why_no_leader())
        if len(poll.asked) > 1:  # The session must not wait for this check.
            self._rivals_check = asyncio.create_task(self._warn_of_rivals())
        return poll.leader

    async def _warn_of_rivals(self) -> None:
        if (warning := await rivalry(self._addresses, self._tls)) and warning != self._last_warning:
            self._last_warning = warning
            log.warning("%s", warning)

    async def carry(self, broker: BrokerAddress, opened: Callable[[Send], Receive]) -> None:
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
                await _read(call, outbox, opened(outbox.put))
                tasks.cancel_scope.cancel()
            if await call.code() not in _NO_CAUSE:
                kind = TurnedAway if await call.code() in _REFUSALS else BrokerUnavailable
                raise kind(f"{broker.name} said: {connect_failure(await call.details())}")


async def _read(
    call: grpc.aio.StreamStreamCall[bytes, bytes], outbox: Outbox[FrontendMessage], receive: Receive
) -> None:
    with suppress(grpc.aio.AioRpcError):
        async for data in call:
            messages, outbox.gap_s = codec.decode_with_gap(data)
            receive(messages)


async def _write(outbox: Outbox[FrontendMessage], call: grpc.aio.StreamStreamCall[bytes, bytes]) -> None:
    with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # the reader sees the end too
        await outbox.drain_into(call.write)
