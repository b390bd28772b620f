"""Starts the frontend of a process: one worker in this process, or several under a supervisor."""

from __future__ import annotations

import socket
from pathlib import Path
from typing import TYPE_CHECKING

from capq.cli.supervisor import Supervisor
from capq.client.grpc_transport import GrpcTransport
from capq.config.schema import Config
from capq.frontend.worker import Worker

if TYPE_CHECKING:
    from capq.cli.serve import Servers


async def serve_frontend(
    config: Config,
    servers: Servers,
    sockets: list[socket.socket],
    folder: Path | None,
    own_socket: Path | None,
) -> None:
    settings, token = config.frontend, config.broker.token
    broker = f"unix:{own_socket}" if own_socket else settings.broker
    if folder:
        supervisor = Supervisor(settings, broker, token, folder)
        servers.on_reload.append(lambda new: supervisor.reconfigure(new.frontend))
        await supervisor.serve(sockets, servers.stop)
    else:
        runtime = servers.runtime
        worker = Worker(
            settings, runtime.carry_in_memory if runtime else GrpcTransport(broker.split(","), token)
        )
        servers.routes = worker.routes
        servers.on_reload.append(lambda new: worker.reconfigure(new.frontend))
        await worker.serve(sockets, servers.stop)
    servers.stopped.set()
