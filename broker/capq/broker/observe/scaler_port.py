"""The port of KEDA's scaler. It is open only while this broker leads.

KEDA spreads its calls over all the addresses that accept a connection, and one failed call fails its whole
poll. So a standby cannot refuse calls, as it does on the broker's own port. It refuses the connection.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
import grpc

from capq.broker.handlers import SERVER_OPTIONS, handler_of
from capq.broker.observe.observer import Observer
from capq.broker.observe.scaler import ScalerMethods
from capq.v1.keda import scaler_pb2

MAX_REQUEST_BYTES = 4096
REBIND_S = 10.0
STOP_S = 0.5

_SERVICE = scaler_pb2.DESCRIPTOR.services_by_name["ExternalScaler"]
_OPTIONS = tuple((dict(SERVER_OPTIONS) | {"grpc.max_receive_message_length": MAX_REQUEST_BYTES}).items())

log = logging.getLogger(__name__)


@asynccontextmanager
async def scaler_port(observer: Observer, address: str) -> AsyncIterator[None]:
    """Opens and closes the port within the block, as this broker wins and loses the election."""
    scope = anyio.CancelScope()  # Unlike a task's own cancellation, it respects a shield.

    async def follow() -> None:
        with scope:
            while True:
                await observer.until_demand_sampled()
                if not observer.core.is_standby:
                    await _serve_while_leading(observer, address)

    task = asyncio.create_task(follow())
    try:
        yield
    finally:
        scope.cancel()
        with anyio.CancelScope(shield=True):
            await task


async def _serve_while_leading(observer: Observer, address: str) -> None:
    methods = ScalerMethods(observer)
    handlers = {each.name: handler_of(each, getattr(methods, each.name)) for each in _SERVICE.methods}
    service = grpc.method_handlers_generic_handler(_SERVICE.full_name, handlers)
    server = grpc.aio.server(handlers=[service], options=_OPTIONS)
    try:
        server.add_insecure_port(address)
    except RuntimeError:
        log.error("Cannot open %s for KEDA; trying again in %g s", address, REBIND_S)
        await anyio.sleep(REBIND_S)
        return
    try:
        with anyio.CancelScope(shield=True):
            await server.start()
        while not observer.core.is_standby:
            await observer.until_demand_sampled()
    finally:
        methods.end_streams()
        with anyio.CancelScope(shield=True):
            await server.stop(STOP_S)
