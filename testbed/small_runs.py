"""Runs a benchmark at its smallest size, in a process of its own."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
PATIENCE_S = 100


def assert_prints(name, arguments, pattern, **places):
    """The benchmark must succeed, and print a match of `pattern`. `places` fill the braces in `arguments`."""
    # `plain` only keeps it from compiling. If the suite runs on a build, PYTHONPATH names that.
    env = os.environ | {"CAPQ_BUILD": "plain", "CAPQ_BENCHMARK_SIZE": "small"}
    words = [word.format(**places) for word in arguments.split()]
    command = [sys.executable, "-m", f"benchmarks.{name}", *words]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=log, stderr=log)
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(PATIENCE_S)
        finally:
            process.send_signal(signal.SIGINT)  # It then stops the servers that it has started.
            process.wait()
        log.seek(0)
        output = log.read()
    assert process.returncode == 0 and re.search(pattern, output), output
