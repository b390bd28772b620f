"""A running `capq` command."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from testbed.forked import Forked
from testbed.waiting import eventually

CAPQ = _OUR_CAPQ = Path(sys.executable).with_name("capq")
START_PATIENCE_S = 60


class Process:
    """A `capq` process that leads a group with its workers. Its output goes to files, so it never blocks."""

    def __init__(self, arguments, stem, env=None):
        self.arguments = [str(argument) for argument in arguments]
        self._stdout, self._stderr = stem.with_suffix(".out"), stem.with_suffix(".log")
        self._log_read = 0
        self.env = env
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("CAPQ_")}
        inherited.pop("PYTHONDONTWRITEBYTECODE", None)  # else each start compiles every library anew
        inherited["SSL_CERT_FILE"] = os.devnull  # no test needs public authorities, and they are slow to load
        with self._stdout.open("wb") as stdout, self._stderr.open("wb") as stderr:
            self._popen = _start(
                [CAPQ, *self.arguments], stdout, stderr, inherited | {"COLUMNS": "200"} | (env or {})
            )
        self.pid = self._popen.pid

    def __repr__(self):
        return f"<capq {self.arguments[0]}, pid {self.pid}>"

    @property
    def output(self):
        return self._stdout.read_text(errors="replace")

    @property
    def log(self):
        return self._stderr.read_text(errors="replace")

    @property
    def running(self):
        return self._popen.poll() is None

    @property
    def memory(self):
        """Resident bytes."""
        return psutil.Process(self.pid).memory_info().rss

    def unread_log(self):
        log = self.log
        unread, self._log_read = log[self._log_read :], len(log)
        return unread

    async def announced(self, label):
        """The address that start-up prints after `Frontend`, `Broker` or `Metrics`."""

        def address():
            assert self.running, f"{self!r} exited with {self._popen.returncode}:\n{self.log}"
            return re.search(rf"^{label}\s+(\S+:\d+\S*)\s", self.output + self.log, re.MULTILINE)

        return (await eventually(address, timeout=START_PATIENCE_S))[1]

    async def until_logged(self, text, times=1):
        await eventually(lambda: self.log.count(text) >= times)

    async def exit_code(self):
        await eventually(lambda: not self.running, timeout=START_PATIENCE_S)
        return self._popen.returncode

    def signal(self, number):
        self._popen.send_signal(number)

    def kill(self):
        """Sends SIGKILL to the process and its workers."""
        if self._popen.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._popen.send_signal(signal.SIGKILL)  # it may not lead its group yet
        self._popen.wait()


def _start(command, stdout, stderr, env):
    """Forks under pytest, which is quicker. Benchmarks start from nothing, since they measure memory."""
    is_usual = command[0] == _OUR_CAPQ and env.get("PYTHONPATH") == os.environ.get("PYTHONPATH")
    if is_usual and "PYTEST_CURRENT_TEST" in env:
        return Forked(command, stdout, stderr, env)
    streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
    return subprocess.Popen(command, env=env, start_new_session=True, **streams)
