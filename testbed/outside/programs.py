"""Outside programs and files that some tests need. `scripts/install-programs` installs them.

A test that lacks one skips on a user's machine. In CI it fails, so that a broken install cannot pass unseen.
"""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NoReturn

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from scripts.cache import CONDA_PREFIX, GGUF_MODEL, OLLAMA_PREFIX, STAMP
from testbed.waiting import PATIENCE_S

# Pinned copies come before the user's own. Debian puts nginx in /usr/sbin, which only root has on its PATH.
_PINNED = [Path(sys.executable).parent, CONDA_PREFIX / "bin", OLLAMA_PREFIX / "bin"]
_FOLDERS = [*_PINNED, *os.get_exec_path(), "/usr/sbin"]
START_PATIENCE_S = 90


def require(name: str) -> str:
    """The path of a program."""
    return shutil.which(name, path=os.pathsep.join(map(str, _FOLDERS))) or _missing(name)


def require_model() -> str:
    """The path of a small chat model that llama.cpp can load."""
    return str(GGUF_MODEL) if GGUF_MODEL.exists() else _missing(GGUF_MODEL.name)


def require_folder(folder: Path) -> Path:
    """A folder of scripts/cache.py, if it was installed to the end."""
    return folder if (folder / STAMP).exists() else _missing(folder.name)


def start_server(program, flags, log, is_ready):
    """Starts a server, and returns its `Popen` once it is ready. It blocks, for fixtures of any scope."""
    command = [program, *(f"--{name}={value}" for name, value in flags.items())]
    with log.open("ab") as output:
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    deadline = time.monotonic() + START_PATIENCE_S
    try:
        while not is_ready():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
            time.sleep(0.05)
    except BaseException:
        server.kill()
        server.wait()
        raise
    return server


class EngineServer:
    """A real model server. It starts when it is made, so make several and then wait for each.

    Its processes form a group, which is killed when its `with` block ends or the test process dies.
    Every run appends to `log`.
    """

    health_path = "/health"
    start_patience_s = START_PATIENCE_S

    def __init__(self, port, log):
        self.url = f"http://{port.address}"
        self.port = port
        self.log = log
        self._guard = self._process = None

    def __repr__(self):
        return f"<{type(self).__name__} {self.url}>"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def is_running(self):
        return self._process.poll() is None

    def wait_until_loaded(self):
        """Waits until its health check passes. It blocks, so a fixture of any scope can call it."""
        deadline = time.monotonic() + self.start_patience_s
        with httpx.Client(timeout=PATIENCE_S, trust_env=False, verify=False) as client:
            while True:
                assert self.is_running and time.monotonic() < deadline, self._end_of_log()
                with contextlib.suppress(httpx.TransportError):
                    if client.get(self.url + self.health_path).is_success:
                        return
                time.sleep(0.1)

    async def until_loaded(self):
        await asyncio.to_thread(self.wait_until_loaded)

    def signal(self, number):
        """Signals the process that serves HTTP, and none of its children."""
        self._process.send_signal(number)

    def processes(self):
        """Lists the live processes of its group, orphans included."""
        members = []
        for process in psutil.process_iter() if self._guard else ():
            with contextlib.suppress(ProcessLookupError, psutil.Error):
                if os.getpgid(process.pid) == self._guard.pid and process.status() != psutil.STATUS_ZOMBIE:
                    members.append(process)
        return [process for process in members if process.pid != self._guard.pid]

    def kill(self):
        """Kills the whole group, and returns once its port is free."""
        if self._guard is None:
            return
        os.killpg(self._guard.pid, signal.SIGKILL)
        if self._process:
            self._process.wait()
        deadline = time.monotonic() + PATIENCE_S
        while self.processes() and time.monotonic() < deadline:
            time.sleep(0.02)
        self._guard.communicate()
        self._guard = None

    async def get(self, path):
        return await self._request("GET", path)

    async def post(self, path, json=None):
        return await self._request("POST", path, json)

    async def metrics(self, **labels):
        return totals((await self.get("/metrics")).text, **labels)

    async def _request(self, method, path, json=None):
        async with httpx.AsyncClient(timeout=PATIENCE_S, trust_env=False, verify=False) as client:
            return await client.request(method, self.url + path, json=json)

    def _launch(self, command, env):
        self.kill()
        # The guard leads the group. Its input ends when this process does, however that happens.
        self._guard = subprocess.Popen(
            ["sh", "-c", "read _; kill -KILL 0"], stdin=subprocess.PIPE, process_group=0
        )
        with self.log.open("ab") as output:
            self._process = subprocess.Popen(
                [str(part) for part in command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | {name: str(value) for name, value in env.items()},
                process_group=self._guard.pid,
            )

    def _end_of_log(self):
        return f"{self} did not start. {self.log} ends:\n{self.log.read_text(errors='replace')[-6000:]}"


def totals(page, **labels):
    """For each name on a Prometheus page, the sum of its series that have these labels."""
    sums = {}
    for family in text_string_to_metric_families(page):
        for sample in family.samples:
            if labels.items() <= sample.labels.items():
                sums[sample.name] = sums.get(sample.name, 0) + sample.value
    return sums


def _missing(name: str) -> NoReturn:
    skip_or_fail(f"needs {name}; scripts/install-programs installs it")


def skip_or_fail(reason: str) -> NoReturn:
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
