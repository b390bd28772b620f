"""The tests' lab for benchmarks, and the settings that give it capq's default timers."""

import contextlib
import os
import resource
import tempfile
from pathlib import Path

# Processes are started while gRPC's threads run, and only ever exec after the fork.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

from benchmarks.size import sized
from capq.config.broker import SessionTimers
from testbed.lab import Lab

TIMERS = sized(SessionTimers(), SessionTimers(beat=0.25, timeout=1, margin=0.25))
DEFAULT_TIMERS = {f"broker.session.{name}": seconds for name, seconds in TIMERS}


@contextlib.asynccontextmanager
async def audited_lab():
    """Yields a lab, and fails at the end unless every count is zero and no process logged a traceback."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 10_000), most_files))
    with tempfile.TemporaryDirectory(prefix="capq-") as directory:
        lab = Lab(Path(directory))
        try:
            yield lab
            await lab.audit()
        except BaseException:
            await lab.close()  # prints the logs
            raise
        with contextlib.redirect_stdout(None):
            await lab.close()
