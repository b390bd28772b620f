"""A worker process of supervisor.py. Its arguments are the descriptors of its listening sockets.

Its standard input is a socket. Each `WorkerConfig` comes over it as a line, and at its end the worker exits.
The worker's event loop sends beats back, which show that it still runs.
"""

from __future__ import annotations

import asyncio
import os
import pickle
import signal
import socket
import sys
from base64 import b64decode, b64encode
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import anyio

from capq.batches.service import BatchService
from capq.config.frontend import FrontendConfig
from capq.frontend.worker import Application, Stop, Worker, proxy
from capq.process.setup import run_process
from capq.session.grpc_transport import GrpcTransport

BEAT_S = 0.5
MAX_CONFIG_BYTES = 64 << 20


@dataclass
class WorkerConfig:
    settings: FrontendConfig
    broker: str
    secret: str | None
    folder: Path
    spool: Path | None
    application: Application | None
    is_successor: bool
    has_successor: bool = False
    kept_in: Path | None = None

    def to_line(self) -> bytes:
        return b64encode(pickle.dumps(vars(self))) + b"\n"

    @classmethod
    def from_line(cls, line: bytes) -> WorkerConfig:
        return cls(**pickle.loads(b64decode(line)))


async def _run_worker() -> None:
    stop = Stop()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.asked.set)
    lines, beats = await asyncio.open_connection(sock=socket.socket(fileno=os.dup(0)), limit=MAX_CONFIG_BYTES)
    if not (first := await lines.readline()):
        return
    config = WorkerConfig.from_line(first)
    worker = Worker(
        config.settings,
        GrpcTransport(config.broker.split(","), config.secret, config.settings.broker_tls.files),
        config.folder,
        config.application or proxy,
        config.spool,
        partial(BatchService, config.kept_in),
    )

    async def follow_updates() -> None:
        with suppress(ConnectionError):
            async for line in lines:
                update = WorkerConfig.from_line(line)
                worker.reconfigure(update.settings)
                if update.has_successor:
                    stop.make_way()
        tasks.cancel_scope.cancel()

    async def beat() -> None:
        while not beats.is_closing():
            beats.write(b".")
            await anyio.sleep(BEAT_S)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(follow_updates)
        tasks.start_soon(beat)
        sockets = [socket.socket(fileno=int(each)) for each in sys.argv[1:]]
        await worker.serve(sockets, stop, is_successor=config.is_successor)
        tasks.cancel_scope.cancel()


if __name__ == "__main__":
    # A terminal sends these signals to the whole process group, and only the supervisor should act.
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    run_process(_run_worker)
