"""Serves the methods over gRPC, behind the token, with reflection and health."""

from __future__ import annotations

import hmac
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import anyio
import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from capq.broker.rpc import RpcError
from capq.broker.rpc.administration import AdministrationMethods
from capq.broker.rpc.inspection import InspectionMethods
from capq.broker.rpc.leases import LeaseMethods
from capq.broker.rpc.sessions import SessionMethods
from capq.broker.runtime import Runtime
from capq.protocol.addresses import join
from capq.protocol.channels import SERVER_OPTIONS, SERVICE
from capq.v1 import broker_pb2

STOP_S = 0.5

Context = grpc.aio.ServicerContext[Any, Any]


@asynccontextmanager
async def grpc_server(
    runtime: Runtime,
    host: str,
    port: int,
    token: str | None,
    *,
    admits_frontends: bool,
    own_socket: Path | None,
) -> AsyncIterator[int]:
    """Yields the port. Raises OSError if it cannot listen."""
    groups = (
        SessionMethods(runtime, admits_frontends=admits_frontends),
        LeaseMethods(runtime),
        InspectionMethods(runtime.core),
        AdministrationMethods(runtime),
    )
    handlers = {
        method.name: _handler(
            method, next(getattr(g, method.name) for g in groups if hasattr(g, method.name)), token
        )
        for method in broker_pb2.DESCRIPTOR.services_by_name["BrokerService"].methods
    }
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler(SERVICE, handlers)], options=SERVER_OPTIONS
    )
    checks = health.aio.HealthServicer()
    await checks.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    try:
        port = server.add_insecure_port(join(host, port))
        if own_socket:
            server.add_insecure_port(f"unix:{own_socket}")
    except RuntimeError:
        raise OSError("gRPC could not bind the address") from None
    await server.start()
    try:
        yield port
    finally:
        with anyio.CancelScope(shield=True):
            runtime.close_links()  # gRPC would log a traceback for each call that it has to cancel
            await server.stop(STOP_S)


def _handler(
    method: MethodDescriptor, behaviour: Callable[..., Awaitable[Any]], token: str | None
) -> grpc.RpcMethodHandler[Any, Any]:
    is_session = method.name == "Session"

    async def call(request: Any, context: Context) -> Any:
        try:
            if token:
                _check_token(context, token)
            return await (behaviour(request, context) if is_session else behaviour(request))
        except RpcError as error:
            await context.abort(error.code, str(error))

    if is_session:
        return grpc.stream_stream_rpc_method_handler(call)  # the codec takes and gives bytes
    request_type, response_type = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
    return grpc.unary_unary_rpc_method_handler(call, request_type.FromString, response_type.SerializeToString)


def _check_token(context: Context, token: str) -> None:
    given = next((value for key, value in context.invocation_metadata() or () if key == "authorization"), "")
    if not hmac.compare_digest(str(given).encode(), f"Bearer {token}".encode()):
        cause = "the token is wrong" if given else "this broker needs a token"
        raise RpcError(
            grpc.StatusCode.UNAUTHENTICATED, f"{cause}; set CAPQ_TOKEN, or send `authorization: Bearer`"
        )
