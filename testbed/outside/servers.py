"""Runs an outside program as a server: starts it, waits until it is ready, and ends it."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import time

import httpx
import psutil

from testbed.metrics import totals
from testbed.waiting import PATIENCE_S

START_PATIENCE_S = 90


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
    """A real HTTP server, mostly an engine. It starts when it is made, so make several before you wait.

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


class PythonEngineServer(EngineServer):
    """A vLLM or an SGLang. Each is slow to start, so tests share it for as long as it is as new.

    `flags` and `env` come after the defaults, and so override them. A flag's value may be a dict.
    """

    start_patience_s = 400

    def __init__(self, port, log, *, slots=4, flags=(), env=None):
        super().__init__(port, log)
        self.slots = slots
        self.start(flags, env)

    @property
    def is_as_new(self):
        """Whether it runs with the default flags and environment, and has had no signal."""
        return self.is_running and not self._changed

    def start(self, flags=(), env=None):
        """Kills it if it runs, and starts it on the same port. It does not wait."""
        self._changed = bool(flags or env)
        command, usual_env = self._defaults()
        command += [json.dumps(flag) if isinstance(flag, dict) else flag for flag in flags]
        self._launch(command, usual_env | (env or {}))

    async def restart(self, flags=(), env=None):
        """Restarts it with these in place of the last run's `flags` and `env`, and waits for it."""
        self.start(flags, env)
        await self.until_loaded()

    def signal(self, number):
        self._changed = True
        super().signal(number)

    def _defaults(self):
        """Returns its command and its environment."""
        raise NotImplementedError
