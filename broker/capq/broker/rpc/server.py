"""The gRPC server: the broker's methods behind a check of the caller's access, plus reflection and health."""

from __future__ import annotations

import asyncio
import secrets
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import Any

import anyio
import grpc
from google.protobuf.descriptor import MethodDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from capq.broker.access import Access, access_of
from capq.broker.errors import RpcError, standing_by
from capq.broker.handlers import SERVER_OPTIONS, Context, handler_of
from capq.broker.observe.methods import InspectionMethods
from capq.broker.rpc.administration import AdministrationMethods
from capq.broker.rpc.leases import LeaseMethods
from capq.broker.rpc.registration import RegistrationMethods
from capq.broker.rpc.roster import RosterMethods
from capq.broker.rpc.sessions import SessionMethods
from capq.broker.runtime import Runtime
from capq.broker.wakeups import warn_unless_attached
from capq.config.broker import BrokerConfig
from capq.net.addresses import join
from capq.net.brokers import BROKER_ID, SERVICE
from capq.net.tls import Reloading, TlsFiles
from capq.v1 import broker_pb2

STOP_S = 0.5
KEEP_SOCKET_S = 0.5


class _Health(health.aio.HealthServicer):
    """The standard health service. Its answers carry an id, so callers can tell two brokers apart."""

    def __init__(self) -> None:
        super().__init__()
        self._trailers = ((BROKER_ID, secrets.token_hex(8)),)

    async def Check(self, request: Any, context: Any) -> Any:
        context.set_trailing_metadata(self._trailers)
        return await super().Check(request, context)


@asynccontextmanager
async def grpc_server(
    runtime: Runtime,
    settings: BrokerConfig,
    host: str,
    *,
    admits_frontends: bool,
    own_socket: Path | None,
) -> AsyncIterator[int]:
    """Serves within the block, and yields the port. Raises OSError if it cannot listen."""
    groups = (
        SessionMethods(runtime, admits_frontends=admits_frontends, beat_s=settings.session.beat),
        LeaseMethods(runtime),
        InspectionMethods(runtime.observer),
        AdministrationMethods(runtime),
        RosterMethods(runtime, settings.session.timeout + settings.session.margin),
        RegistrationMethods(runtime.discovery),
    )
    handlers = {
        method.name: _handler(method, getattr(group, method.name), settings, runtime)
        for method in broker_pb2.DESCRIPTOR.services_by_name["BrokerService"].methods
        for group in groups
        if hasattr(group, method.name)
    }
    checks = _Health()

    def new_server() -> grpc.aio.Server:
        server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(SERVICE, handlers)], options=SERVER_OPTIONS
        )
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        return server

    servers = [server := new_server()]

    async def keep_own_socket(path: anyio.Path) -> None:
        """Binds the socket again if it is deleted. That takes a new server, as none can add an address."""
        while True:
            await anyio.sleep(KEEP_SOCKET_S)
            with suppress(RuntimeError, OSError):
                if not await path.exists() and await path.parent.exists():
                    (another := new_server()).add_insecure_port(f"unix:{path}")
                    servers.append(another)
                    await another.start()

    try:
        address = join(host, settings.port)
        if settings.tls.cert:
            port = server.add_secure_port(address, _credentials(settings.tls.files))
        else:
            port = server.add_insecure_port(address)
        if own_socket:
            server.add_insecure_port(f"unix:{own_socket}")
    except RuntimeError:
        raise OSError("gRPC could not bind the address") from None
    upkeep = [asyncio.create_task(_report_leadership(runtime, checks))]
    if own_socket:
        upkeep.append(asyncio.create_task(keep_own_socket(anyio.Path(own_socket))))
    try:
        await server.start()
        warn_unless_attached(asyncio.get_running_loop())
        yield port
    finally:
        for task in upkeep:
            task.cancel()
        with anyio.CancelScope(shield=True):
            runtime.close_links()  # gRPC would log a traceback for each call that it has to cancel
            await asyncio.gather(*(each.stop(STOP_S) for each in servers))


async def _report_leadership(runtime: Runtime, checks: health.aio.HealthServicer) -> None:
    """Reports the service as healthy only while this broker leads. Callers find the leader that way."""
    states = health_pb2.HealthCheckResponse
    while True:
        runtime.leadership_changed.clear()
        await checks.set(SERVICE, states.NOT_SERVING if runtime.core.is_standby else states.SERVING)
        await runtime.leadership_changed.wait()


def _handler(
    method: MethodDescriptor, serve: Callable[..., Awaitable[Any]], settings: BrokerConfig, runtime: Runtime
) -> grpc.RpcMethodHandler[Any, Any]:
    """Wraps a method with the checks of access and leadership."""
    needed = Access.READER if hasattr(InspectionMethods, method.name) else Access.OPERATOR

    async def admit(request: Any, context: Context) -> None:
        _check_access(context, settings, needed)
        if needed is Access.OPERATOR and not runtime.core.leads(monotonic()):
            if hasattr(RegistrationMethods, method.name):
                # A standby records the call in case it is elected, but sends the caller on to the leader.
                with suppress(RpcError):
                    await serve(request)
            raise standing_by(runtime.observer.election)

    return handler_of(method, serve, admit)


def _check_access(context: Context, settings: BrokerConfig, needed: Access) -> None:
    given = next((value for key, value in context.invocation_metadata() or () if key == "authorization"), "")
    certificate = context.auth_context()
    names = (*certificate.get("x509_common_name", ()), *certificate.get("x509_subject_alternative_name", ()))
    access = access_of(settings, str(given), (name.decode(errors="replace") for name in names))
    if access is Access.NONE:
        cause = "the secret is wrong" if given else "this broker needs a secret"
        fix = "set CAPQ_TOKEN, or send `authorization: Bearer`"
        raise RpcError(grpc.StatusCode.UNAUTHENTICATED, f"{cause}; {fix}")
    if access < needed:
        raise RpcError(grpc.StatusCode.PERMISSION_DENIED, "these credentials may only inspect the broker")


def _credentials(files: TlsFiles) -> grpc.ServerCredentials:
    def load() -> grpc.ServerCertificateConfiguration:
        files.load_identity(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))  # gRPC would not say what is wrong.
        ca, key, cert = files.pem()
        return grpc.ssl_server_certificate_configuration([(key or b"", cert or b"")], ca)

    latest = Reloading(files, load)

    def for_new_connection() -> Any:
        return latest.current if latest.refresh() else None  # None keeps the one in use.

    return grpc.dynamic_ssl_server_credentials(latest.current, for_new_connection, bool(files.ca))
