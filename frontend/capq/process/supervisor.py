"""Runs several worker processes on one port. Run as a module, this file is one such worker.

The supervisor keeps each worker's socket open, so connections wait in its backlog while a dead worker is
replaced. Each `WorkerConfig` goes to the worker's standard input as a line; at end of input the worker exits.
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
MIN_LIFE_S = 1.0  # A worker that keeps dying is restarted at most this often.
EXIT_S = 2.0
MAX_CONFIG_BYTES = 64 << 20

log = logging.getLogger("capq.process.supervisor")


@dataclass
class WorkerConfig:
    settings: FrontendConfig
    broker: str
    token: str | None
    folder: Path
    application: Application | None
    is_successor: bool
    hand_over: bool = False


class Supervisor:
    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._workers: set[subprocess.Popen[bytes]] = set()

    @property
    def pids(self) -> list[int]:
        return [worker.pid for worker in self._workers]

    def reconfigure(self, settings: FrontendConfig) -> None:
        self._config.settings = settings
        for worker in self._workers:
            self._send_config(worker)

    def has_taken_over(self) -> None:
        """Makes replacement workers accept without waiting for the broker, since the predecessor is gone."""
        self._config.is_successor = False

    async def serve(self, sockets_by_worker: list[list[socket.socket]], stop: Stop) -> None:
        async with anyio.create_task_group() as tasks:
            for sockets in sockets_by_worker:
                tasks.start_soon(self._supervise, [each.fileno() for each in sockets], stop.asked)
            await stop.asked.wait()
            self._config.hand_over = stop.has_successor
            for worker in self._workers:
                if stop.has_successor:
                    self._send_config(worker)
                else:
                    worker.terminate()

    async def _supervise(self, descriptors: list[int], stop: anyio.Event) -> None:
        command = [sys.executable, "-P", "-m", "capq.process.supervisor", *map(str, descriptors)]
        while not stop.is_set():
            started_at = monotonic()
            worker = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, pass_fds=descriptors)
            self._workers.add(worker)
            try:
                self._send_config(worker)
                await _wait_for_exit(worker)
            finally:
                self._workers.remove(worker)
                await _stop_worker(worker)
            if not stop.is_set():
                log.warning("Worker %d ended with status %d; starting another", worker.pid, worker.returncode)
                await anyio.sleep(max(0, started_at + MIN_LIFE_S - monotonic()))

    def _send_config(self, worker: subprocess.Popen[bytes]) -> None:
        assert worker.stdin
        with suppress(BrokenPipeError):
            worker.stdin.write(b64encode(pickle.dumps(self._config)) + b"\n")


async def _wait_for_exit(worker: subprocess.Popen[bytes]) -> None:
    while worker.poll() is None:
        await anyio.sleep(POLL_S)


async def _stop_worker(worker: subprocess.Popen[bytes]) -> None:
    assert worker.stdin
    worker.stdin.close()
    with anyio.move_on_after(EXIT_S, shield=True):
        await _wait_for_exit(worker)
    worker.kill()
    worker.wait()


def _read_config(line: bytes) -> WorkerConfig:
    config: WorkerConfig = pickle.loads(b64decode(line))
    return config


async def _run_worker() -> None:
    stop, lines, loop = Stop(), asyncio.StreamReader(MAX_CONFIG_BYTES), asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, stop.asked.set)
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), sys.stdin)
    config = _read_config(await lines.readline())
    worker = Worker(
        config.settings,
        GrpcTransport(config.broker.split(","), config.token, config.settings.broker_tls.files),
        config.folder,
        config.application or proxy,
    )

    async def follow_updates() -> None:
        async for line in lines:
            update = _read_config(line)
            worker.reconfigure(update.settings)
            if update.hand_over:
                stop.hand_over()
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(follow_updates)
        sockets = [socket.socket(fileno=int(each)) for each in sys.argv[1:]]
        await worker.serve(sockets, stop, is_successor=config.is_successor)
        tasks.cancel_scope.cancel()


if __name__ == "__main__":
    # A terminal sends these signals to the whole process group, and only the supervisor should act.
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    run_process(_run_worker)
