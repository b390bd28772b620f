"""Turns a method of the broker into a gRPC handler, for its own service and for KEDA's."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message_factory import GetMessageClass

from capq.broker.errors import RpcError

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
