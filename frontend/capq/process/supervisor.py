"""Several workers on one port. Run as a module, this is one of them.

The supervisor keeps each worker's socket open, so connections wait in its backlog while a dead worker is
replaced. It writes a worker's orders to its standard input, a line each; when that ends, so does the worker.
"""

from __future__ import annotations

import asyncio
import logging
import pickle
import signal
import socket
import subprocess
import sys
from base64 import b64decode, b64encode
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

import anyio

from capq.config.frontend import FrontendConfig
from capq.frontend.worker import Application, Stop, Worker, proxy
from capq.process.setup import run_process
from capq.session.grpc_transport import GrpcTransport

POLL_S = 0.05
MIN_LIFE_S = 1.0  # a worker that dies sooner is replaced after that, not in a tight loop
EXIT_S = 2.0
MAX_ORDERS_BYTES = 64 << 20

log = logging.getLogger("capq.process.supervisor")


@dataclass
class Orders:
    settings: FrontendConfig
    broker: str
    token: str | None
    folder: Path
    application: Application | None
    is_successor: bool
    hand_over: bool = False


class Supervisor:
    def __init__(self, orders: Orders) -> None:
        self._orders = orders
        self._workers: set[subprocess.Popen[bytes]] = set()

    @property
    def pids(self) -> list[int]:
        return [worker.pid for worker in self._workers]

    def reconfigure(self, settings: FrontendConfig) -> None:
        self._orders.settings = settings
        for worker in self._workers:
            self._instruct(worker)

    def has_taken_over(self) -> None:
        """Nobody else accepts now, so a replacement worker must not wait for the broker before it does."""
        self._orders.is_successor = False

    async def serve(self, sockets_by_worker: list[list[socket.socket]], stop: Stop) -> None:
        async with anyio.create_task_group() as tasks:
            for sockets in sockets_by_worker:
                tasks.start_soon(self._keep_a_worker, [each.fileno() for each in sockets], stop.asked)
            await stop.asked.wait()
            self._orders.hand_over = stop.has_successor
            for worker in self._workers:
                if stop.has_successor:
                    self._instruct(worker)
                else:
                    worker.terminate()

    async def _keep_a_worker(self, descriptors: list[int], stop: anyio.Event) -> None:
        command = [sys.executable, "-P", "-m", "capq.process.supervisor", *map(str, descriptors)]
        while not stop.is_set():
            started_at = monotonic()
            worker = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, pass_fds=descriptors)
            self._workers.add(worker)
            try:
                self._instruct(worker)
                await _exit_of(worker)
            finally:
                self._workers.remove(worker)
                await _dismiss(worker)
            if not stop.is_set():
                log.warning("Worker %d ended with status %d; starting another", worker.pid, worker.returncode)
                await anyio.sleep(max(0, started_at + MIN_LIFE_S - monotonic()))

    def _instruct(self, worker: subprocess.Popen[bytes]) -> None:
        assert worker.stdin
        with suppress(BrokenPipeError):
            worker.stdin.write(b64encode(pickle.dumps(self._orders)) + b"\n")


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


def _read_orders(line: bytes) -> Orders:
    orders: Orders = pickle.loads(b64decode(line))
    return orders


async def _work() -> None:
    stop, lines, loop = Stop(), asyncio.StreamReader(MAX_ORDERS_BYTES), asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, stop.asked.set)
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), sys.stdin)
    orders = _read_orders(await lines.readline())
    worker = Worker(
        orders.settings,
        GrpcTransport(orders.broker.split(","), orders.token, orders.settings.broker_tls.files),
        orders.folder,
        orders.application or proxy,
    )

    async def follow_orders() -> None:
        async for line in lines:
            news = _read_orders(line)
            worker.reconfigure(news.settings)
            if news.hand_over:
                stop.hand_over()
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(follow_orders)
        sockets = [socket.socket(fileno=int(each)) for each in sys.argv[1:]]
        await worker.serve(sockets, stop, is_successor=orders.is_successor)
        tasks.cancel_scope.cancel()


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGHUP):  # a terminal sends these to us all; the supervisor decides
        signal.signal(number, signal.SIG_IGN)
    run_process(_work)
