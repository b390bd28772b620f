"""Several workers on one port. Run as a module, this is one of them.

The supervisor keeps each worker's socket open, so connections wait in its backlog while a dead worker is
replaced. It writes a worker's orders to its standard input, a line each; when that ends, so does the worker.
"""

from __future__ import annotations

import asyncio
import logging
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from time import monotonic

import anyio
from pydantic import BaseModel

from capq.cli.process import run_process
from capq.client.grpc_transport import GrpcTransport
from capq.config.schema import FrontendConfig
from capq.frontend.worker import Worker

POLL_S = 0.05
SHORTEST_LIFE_S = 1.0  # a worker that dies sooner is replaced after that, not in a tight loop
EXIT_S = 2.0

log = logging.getLogger("capq.cli.supervisor")


class _Orders(BaseModel):
    settings: FrontendConfig
    broker: str
    token: str | None
    folder: Path


class Supervisor:
    def __init__(self, settings: FrontendConfig, broker: str, token: str | None, folder: Path) -> None:
        self._orders = _Orders(settings=settings, broker=broker, token=token, folder=folder)
        self._workers: set[subprocess.Popen[bytes]] = set()

    def reconfigure(self, settings: FrontendConfig) -> None:
        self._orders.settings = settings
        for worker in self._workers:
            self._instruct(worker)

    async def serve(self, sockets: list[socket.socket], stop: anyio.Event) -> None:
        async with anyio.create_task_group() as tasks:
            for listener in sockets:
                tasks.start_soon(self._keep_a_worker, listener, stop)
            await stop.wait()
            for worker in self._workers:
                worker.terminate()

    async def _keep_a_worker(self, listener: socket.socket, stop: anyio.Event) -> None:
        command = [sys.executable, "-P", "-m", "capq.cli.supervisor", str(listener.fileno())]
        while not stop.is_set():
            started_at = monotonic()
            worker = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, pass_fds=[listener.fileno()])
            self._workers.add(worker)
            try:
                self._instruct(worker)
                await _exit_of(worker)
            finally:
                self._workers.remove(worker)
                await _dismiss(worker)
            if not stop.is_set():
                log.warning("Worker %d ended with status %d; starting another", worker.pid, worker.returncode)
                await anyio.sleep(max(0, started_at + SHORTEST_LIFE_S - monotonic()))

    def _instruct(self, worker: subprocess.Popen[bytes]) -> None:
        assert worker.stdin
        with suppress(BrokenPipeError):
            worker.stdin.write(self._orders.model_dump_json().encode() + b"\n")


async def _exit_of(worker: subprocess.Popen[bytes]) -> None:
    while worker.poll() is None:
        await anyio.sleep(POLL_S)


async def _dismiss(worker: subprocess.Popen[bytes]) -> None:
    assert worker.stdin
    worker.stdin.close()
    with anyio.move_on_after(EXIT_S, shield=True):
        await _exit_of(worker)
    worker.kill()
    worker.wait()


async def _work() -> None:
    stop, lines, loop = anyio.Event(), asyncio.StreamReader(), asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), sys.stdin)
    orders = _Orders.model_validate_json(await lines.readline())
    worker = Worker(orders.settings, GrpcTransport(orders.broker.split(","), orders.token), orders.folder)

    async def follow_orders() -> None:
        async for line in lines:
            worker.reconfigure(_Orders.model_validate_json(line).settings)
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(follow_orders)
        await worker.serve([socket.socket(fileno=int(sys.argv[1]))], stop)
        tasks.cancel_scope.cancel()


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGHUP):  # a terminal sends these to us all; the supervisor decides
        signal.signal(number, signal.SIG_IGN)
    run_process(_work)
