"""A real PostgreSQL with its own cluster. It needs no event loop, so a fixture of any scope can own it."""

import contextlib
import itertools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from urllib.parse import quote

import psutil
import psycopg

from testbed.outside.programs import require
from testbed.outside.servers import START_PATIENCE_S
from testbed.sockets import LOOPBACK, ReservedPort

USER = "capq"
PASSWORD = "MARKER@of/the?pass%word:#'"


class Postgres:
    """`with Postgres() as postgres:` and then `postgres.new_database()`, which gives a URL."""

    def __init__(self):
        debians = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))  # They are on no PATH.
        self.programs = (debians[-1] if debians else Path(require("initdb")).resolve()).parent
        self._port = ReservedPort()
        self.address = self._port.address
        self._folder = Path(tempfile.mkdtemp())  # Only their owner can enter pytest's folders.
        self._numbers, self._databases = itertools.count(1), []
        self._popen = self._guard = None
        self._options = {"cwd": self._folder, "stdin": subprocess.DEVNULL, "stderr": subprocess.STDOUT}
        if os.geteuid() == 0:  # It refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(self._folder, nobody.pw_uid, nobody.pw_gid)
            self._options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def __enter__(self):
        try:
            self._create()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        self._port.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def url(self, database):
        return f"postgresql://{USER}:{quote(PASSWORD, safe='')}@{self.address}/{database}"

    def new_database(self, options=""):
        name = f"store_{next(self._numbers)}"
        self.run(self.url("postgres"), f"CREATE DATABASE {name} {options}")
        self._databases.append(name)
        return self.url(name)

    def tidy(self):
        """Readies it for the next test."""
        self.thaw() if self._popen.poll() is None else self.start()
        while self._databases:
            self.run(self.url("postgres"), f"DROP DATABASE {self._databases.pop()} WITH (FORCE)")

    def run(self, url, statements):
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(statements)

    def start(self):
        """Returns once it serves. After a `stop` it has its data and its address again."""
        settings = {
            "listen_addresses": LOOPBACK,
            "port": self._port.number,
            "unix_socket_directories": "",
            "fsync": "off",  # a busy disk would look like a failure
        }
        command = [self.programs / "postgres", "-D", "data", *(f"--{k}={v}" for k, v in settings.items())]
        log, deadline = self._folder / "log", time.monotonic() + START_PATIENCE_S
        with log.open("ab") as output:
            self._popen = subprocess.Popen(command, stdout=output, **self._options)
        # The guard's input ends when this process does, however that happens.
        script = f"read _; kill -QUIT {self._popen.pid}; kill -CONT {self._popen.pid}"
        self._guard = subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, start_new_session=True)
        while not self._answers():
            assert self._popen.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
            time.sleep(0.05)

    def stop(self):
        """Ends it at once, as a crash would."""
        if self._guard:
            self._guard.kill()
            self._guard.communicate()
            self._guard = None
        if self._popen and self._popen.poll() is None:
            self.thaw()
            self._popen.send_signal(signal.SIGQUIT)
            self._popen.wait()

    def freeze(self):
        """Its connections stay open, and new ones are accepted, but nothing is answered."""
        self._signal_all(signal.SIGSTOP)

    def thaw(self):
        self._signal_all(signal.SIGCONT)

    def _signal_all(self, number):
        self._popen.send_signal(number)
        for child in psutil.Process(self._popen.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                child.send_signal(number)

    def _create(self):
        (self._folder / "password").write_text(PASSWORD)
        (self._folder / "password").chmod(0o644)
        flags = ["--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--no-locale", "--no-sync"]
        command = [self.programs / "initdb", "-D", "data", "-U", USER, *flags]
        result = subprocess.run(command, stdout=subprocess.PIPE, text=True, **self._options)
        assert result.returncode == 0, result.stdout

    def _answers(self):
        try:
            psycopg.connect(self.url("postgres"), connect_timeout=5).close()
        except psycopg.OperationalError:
            return False
        return True
