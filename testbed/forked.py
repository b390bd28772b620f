"""Starts the `capq` command by forking a process that has imported it.

The tests start hundreds of capq processes, and imports were half of all their CPU time. Workers, helpers
and the tests of installation still start from nothing.
"""

import contextlib
import multiprocessing
import os
import sys
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *(f"capq.process.{each}" for each in ("serve", "broker_part", "frontend_part")),
        "capq.cli.status_view",
        __name__,
    ]
)


class Forked:
    """A forked `capq`, with the members of `subprocess.Popen` that `Process` uses."""

    def __init__(self, command, stdout, stderr, env):
        arguments = [str(each) for each in command], stdout.name, stderr.name, env, Path.cwd()
        self._process = _CONTEXT.Process(target=_become_capq, args=arguments)
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self):
        self._process.join()

    def send_signal(self, number):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


def _become_capq(argv, stdout, stderr, env, folder):
    from capq.cli import main

    os.setsid()
    os.chdir(folder)
    for descriptor, (path, mode) in enumerate([(os.devnull, "rb"), (stdout, "ab"), (stderr, "ab")]):
        with Path(path).open(mode) as file:
            os.dup2(file.fileno(), descriptor)
    grpc_settings = {name: value for name, value in os.environ.items() if name.startswith("GRPC_")}
    os.environ.clear()
    os.environ.update(grpc_settings | env)
    sys.argv = argv
    main(prog_name="capq")
