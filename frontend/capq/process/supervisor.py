"""Runs several worker processes on one port. Run as a module, this file is one such worker.

The supervisor keeps each worker's socket open, so connections wait in its backlog while a dead worker is
replaced. The worker's standard input is a socket. Each `WorkerConfig` goes over it as a line, and at its end
the worker exits. Beats from the worker's event loop come back, and a worker that sends none is killed.
"""

from __future__ import annotations

import asyncio
import logging
import os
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
EXIT_S = 5.0  # Its last lines of output may wait that long for a reader.
BEAT_S = 0.5
SILENCE_S = 5.0  # By then the broker has freed its tokens, and its streams have stood still as long.
START_S = 60.0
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
        self._workers: dict[subprocess.Popen[bytes], asyncio.StreamWriter] = {}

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
            try:
                worker = await self._run_one(command, descriptors, stop)
                cause = f"Worker {worker.pid} ended with status {worker.returncode}"
            except OSError as error:
                cause = f"A worker could not be started ({error.strerror})"
            if not stop.is_set():
                log.warning("%s; starting another", cause)
                await anyio.sleep(max(0, started_at + MIN_LIFE_S - monotonic()))

    async def _run_one(
        self, command: list[str], descriptors: list[int], stop: anyio.Event
    ) -> subprocess.Popen[bytes]:
        ours, theirs = socket.socketpair()
        with theirs:
            beats, configs = await asyncio.open_connection(sock=ours)
            try:
                worker = subprocess.Popen(command, stdin=theirs.fileno(), pass_fds=descriptors)
            except OSError:
                configs.close()
                raise
        self._workers[worker] = configs
        try:
            if not stop.is_set():
                self._send_config(worker)
                await _watch(worker, beats)
        finally:
            self._workers.pop(worker).transport.abort()
            await _stop_worker(worker)
        return worker

    def _send_config(self, worker: subprocess.Popen[bytes]) -> None:
        if not (configs := self._workers[worker]).is_closing():
            configs.write(b64encode(pickle.dumps(self._config)) + b"\n")


async def _watch(worker: subprocess.Popen[bytes], beats: asyncio.StreamReader) -> None:
    """Returns when the worker ends, or has been killed for its silence.

    It counts its own waits and not the time, so a pause of the whole group or host kills nobody.
    """
    patience_s = START_S
    with suppress(ConnectionError):
        while patience_s > 0:
            patience_s -= BEAT_S
            with anyio.move_on_after(BEAT_S):
                if not await beats.read(MAX_CONFIG_BYTES):
                    return
                patience_s = SILENCE_S
        log.warning("Worker %d does not respond, so it is killed", worker.pid)
        worker.kill()


async def _wait_for_exit(worker: subprocess.Popen[bytes]) -> None:
    while worker.poll() is None:
        await anyio.sleep(POLL_S)


async def _stop_worker(worker: subprocess.Popen[bytes]) -> None:
    with anyio.move_on_after(EXIT_S, shield=True):
        await _wait_for_exit(worker)
    worker.kill()
    with anyio.move_on_after(EXIT_S, shield=True):  # One that waits for a disk cannot even be killed.
        await _wait_for_exit(worker)


def _read_config(line: bytes) -> WorkerConfig:
    config: WorkerConfig = pickle.loads(b64decode(line))
    return config


async def _run_worker() -> None:
    stop = Stop()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.asked.set)
    lines, beats = await asyncio.open_connection(sock=socket.socket(fileno=os.dup(0)), limit=MAX_CONFIG_BYTES)
    if not (first := await lines.readline()):
        return
    config = _read_config(first)
    worker = Worker(
        config.settings,
        GrpcTransport(config.broker.split(","), config.token, config.settings.broker_tls.files),
        config.folder,
        config.application or proxy,
    )

    async def follow_updates() -> None:
        with suppress(ConnectionError):
            async for line in lines:
                update = _read_config(line)
                worker.reconfigure(update.settings)
                if update.hand_over:
                    stop.hand_over()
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
