"""Carries a session over gRPC."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import closing

import anyio

from capq.net import grpc_connection
from capq.net.brokers import SERVICE, BrokerAddress, secret_metadata
from capq.net.grpc_connection import CallFailed, GrpcConnection
from capq.net.leader import poll_brokers, rivalry
from capq.net.tls import TlsFiles
from capq.protocol import codec
from capq.protocol.outbox import Outbox
from capq.session.connector import BrokerUnavailable, Receive, Send, TurnedAway

SEARCH_S = 3.0

log = logging.getLogger(__name__)

_REFUSALS = (
    grpc_connection.UNAUTHENTICATED,
    grpc_connection.PERMISSION_DENIED,
    grpc_connection.FAILED_PRECONDITION,
)
_NO_TLS = TlsFiles()


class GrpcTransport:
    """Opens each stream to the current leader, on a new connection, since the old one may be dead."""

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
            async with asyncio.timeout(SEARCH_S):
                connection = await grpc_connection.connect(broker, self._tls)
        except OSError as error:
            raise BrokerUnavailable(
                f"cannot connect to {broker.name} ({str(error) or 'no answer'})"
            ) from None
        with closing(connection):
            connection.start(f"/{SERVICE}/Session", self._metadata)
            failure = await _exchange(connection, opened)
        if isinstance(failure, CallFailed):
            kind = TurnedAway if failure.status in _REFUSALS else BrokerUnavailable
            raise kind(f"{broker.name}{' said' * bool(failure.status)}: {str(failure)[:300]}")
        if failure:
            raise failure


async def _exchange(connection: GrpcConnection, opened: Callable[[Send], Receive]) -> Exception | None:
    outbox = Outbox(codec.to_broker, gathers=True)
    receive = opened(outbox.put)

    def read(data: bytes) -> None:
        messages, outbox.gap_s = codec.decode_with_gap(data)
        receive(messages)

    async def write(data: bytes) -> None:
        connection.send(data)

    connection.on_message = read
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(outbox.drain_into, write)
        failure = await asyncio.shield(connection.ended)
        tasks.cancel_scope.cancel()
    return failure
