"""Carries a session over gRPC."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress

import anyio
import grpc

from capq.client.driver import BrokerUnavailable, Receive, Send
from capq.protocol import codec
from capq.protocol.channels import CLIENT_OPTIONS, SERVICE, connect_failure, token_metadata
from capq.protocol.closing import closing
from capq.protocol.messages import FrontendMessage
from capq.protocol.outbox import Outbox
from capq.protocol.tls import TlsFiles

CONNECT_S = 3.0
_NO_CAUSE = (grpc.StatusCode.OK, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL)  # a write that failed
_NO_TLS = TlsFiles()


class GrpcTransport:
    """Each stream tries the next address, on a new channel: after silence the old socket may be dead."""

    def __init__(self, addresses: Sequence[str], token: str | None, tls: TlsFiles = _NO_TLS) -> None:
        self._tls = tls
        self._addresses = itertools.cycle(addresses)
        self._metadata = token_metadata(token)

    async def __call__(self, opened: Callable[[Send], Receive]) -> None:
        address = next(self._addresses)
        try:
            channel = _channel(address, self._tls)
        except OSError as error:
            raise BrokerUnavailable(f"the TLS files for it cannot be read: {error}") from None
        async with closing(channel):
            if not await _connects(channel):
                cause = f" with TLS ({await _failure(channel)})" if any(self._tls) else ""
                raise BrokerUnavailable(f"cannot connect to {address}{cause}")
            call: grpc.aio.StreamStreamCall[bytes, bytes]
            call = channel.stream_stream(f"/{SERVICE}/Session")(metadata=self._metadata)
            outbox = Outbox(codec.to_broker)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_write, outbox, call)
                await _read(call, opened(outbox.put))
                tasks.cancel_scope.cancel()
            if await call.code() not in _NO_CAUSE:
                raise BrokerUnavailable(f"{address} said: {await call.details()}")


def _channel(address: str, files: TlsFiles) -> grpc.aio.Channel:
    """With TLS if any file is named. Raises OSError."""
    if any(files) and not address.startswith("unix:"):
        return grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(*files.pem()), CLIENT_OPTIONS)
    return grpc.aio.insecure_channel(address, CLIENT_OPTIONS)


async def _connects(channel: grpc.aio.Channel) -> bool:
    states = grpc.ChannelConnectivity
    with anyio.move_on_after(CONNECT_S):
        while (state := channel.get_state(try_to_connect=True)) is not states.TRANSIENT_FAILURE:
            if state is states.READY:
                return True
            await anyio.sleep(0.005)  # a cancelled wait_for_state_change would linger in gRPC's poller
    return False


async def _failure(channel: grpc.aio.Channel) -> str:
    """gRPC tells why it cannot connect only to a call."""
    call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(f"/{SERVICE}/GetStatus")
    try:
        await call(b"", timeout=0.1)
    except grpc.aio.AioRpcError as error:
        return connect_failure(error.details())
    return "it was slow"


async def _read(call: grpc.aio.StreamStreamCall[bytes, bytes], receive: Receive) -> None:
    with suppress(grpc.aio.AioRpcError):
        async for data in call:
            receive(codec.to_frontend.decode(data))


async def _write(outbox: Outbox[FrontendMessage], call: grpc.aio.StreamStreamCall[bytes, bytes]) -> None:
    with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # the reader sees the end too
        await outbox.drain_into(call.write)
