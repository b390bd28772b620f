"""What the broker's own gRPC server shares with KEDA's: its options, and the handler of a method."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message_factory import GetMessageClass

from capq.broker.errors import RpcError
from capq.net.brokers import MAX_MESSAGE_BYTES

SERVER_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.so_reuseport", 0),  # A second broker on the same port would grant the same capacity again.
    # Sessions have heartbeats, so pings only clear dead sockets.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.ping_timeout_ms", 20_000),  # This, and not keepalive_timeout_ms, detects a dead peer.
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
)

Context = grpc.aio.ServicerContext[Any, Any]


def handler_of(
    method: MethodDescriptor,
    serve: Callable[..., Awaitable[Any]],
    admit: Callable[[Any, Context], Awaitable[None]] | None = None,
) -> grpc.RpcMethodHandler[Any, Any]:
    """Calls `admit` and then `serve`, and ends the call with the status of an RpcError from either.

    `serve` gets the request, and the context too if it streams its answer.
    """

    async def call(request: Any, context: Context) -> Any:
        try:
            if admit:
                await admit(request, context)
            return await (serve(request, context) if method.server_streaming else serve(request))
        except RpcError as error:
            await context.abort(error.code, str(error))

    if method.client_streaming:
        return grpc.stream_stream_rpc_method_handler(call)  # The session's codec works on raw bytes.
    decode = GetMessageClass(method.input_type).FromString
    encode = GetMessageClass(method.output_type).SerializeToString
    if method.server_streaming:
        return grpc.unary_stream_rpc_method_handler(call, decode, encode)
    return grpc.unary_unary_rpc_method_handler(call, decode, encode)
