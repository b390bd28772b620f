"""Runs several worker processes on one port. worker_main.py is what each of them runs.

The supervisor keeps each worker's socket open, so connections wait in its backlog while a dead worker is
replaced. A worker that sends no beats is killed.
"""

from __future__ import annotations

import asyncio
import logging
import socket
import subprocess
import sys
from contextlib import suppress
from time import monotonic

import anyio

from capq.config.frontend import FrontendConfig
from capq.frontend.worker import Stop
from capq.process.worker_main import BEAT_S, WorkerConfig

POLL_S = 0.05
MIN_LIFE_S = 1.0  # A worker that keeps dying is restarted at most this often.
EXIT_S = 5.0  # A worker's last lines of output may wait that long for a reader.
SILENCE_S = 5.0  # By then the broker has freed a silent worker's slots.
START_S = 60.0

log = logging.getLogger(__name__)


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
            self._config.has_successor = stop.has_successor
            for worker in self._workers:
                if stop.has_successor:
                    self._send_config(worker)
                else:
                    worker.terminate()

    async def _supervise(self, descriptors: list[int], stop: anyio.Event) -> None:
        command = [sys.executable, "-P", "-m", "capq.process.worker_main", *map(str, descriptors)]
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
            configs.write(self._config.to_line())


async def _watch(worker: subprocess.Popen[bytes], beats: asyncio.StreamReader) -> None:
    """Returns when the worker ends, or has been killed for its silence.

    It counts its own waits and not the time, so a pause of the whole group or host kills nobody.
    """
    patience_s = START_S
    with suppress(ConnectionError):
        while patience_s > 0:
            patience_s -= BEAT_S
            with anyio.move_on_after(BEAT_S):
                if not await beats.read(1 << 16):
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
