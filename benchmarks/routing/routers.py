"""Starts capq or a peer in front of some replicas, on loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

NAMES = ("capq", "capq-split", "capq-least-loaded", "capq-round-robin", "sglang")
SGLANG = "sglang-router==0.3.2"
PEERS = Path(os.environ.get("CAPQ_PEERS", Path.home() / ".cache" / "capq" / "peers"))
CAPQ = [sys.executable, "-m", "capq.cli"]
START_S = 60
SETTLE_S = 5  # for the first probes, and a new broker's recovery window


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def started(command, port):
    """Runs a command until the block ends, which starts once it listens on `port`."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, start_new_session=True)
        try:
            deadline = time.monotonic() + START_S
            while not _listens(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command} did not start: {log.read()[-1500:]}")
                time.sleep(0.05)
            yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextlib.contextmanager
def router(name, replicas, capacity, copies=1):
    """Yields the URLs of `copies` routers side by side. capq's share one broker; a peer's share nothing."""
    ports, broker = [free_port() for _ in range(copies)], free_port()
    is_split = name == "capq-split" or (name != "sglang" and copies > 1)
    placement = name.removesuffix("-split").partition("-")[2] or "cache-aware"
    pool = [*replicas, "--capacity", capacity, "--admin-port", 0, "--set", f"defaults.placement={placement}"]
    with contextlib.ExitStack() as stack:
        if is_split:
            stack.enter_context(started([*CAPQ, "broker", *pool, "--port", broker], broker))
        for port in ports:
            if name == "sglang":
                command = _sglang(replicas)
            elif is_split:
                command = [*CAPQ, "frontend", "--broker", f"127.0.0.1:{broker}"]
            else:
                command = [*CAPQ, "serve", *pool, "--broker-port", broker]
            stack.enter_context(started([*command, "--host", "127.0.0.1", "--port", port], port))
        time.sleep(SETTLE_S)
        yield [f"http://127.0.0.1:{port}" for port in ports]


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _sglang(replicas):
    """It is installed from PyPI on first use."""
    home = PEERS / SGLANG
    python = home / "bin" / "python"
    if not (home / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", SGLANG], check=True)
        (home / "ready").touch()
    flags = (
        f"--policy cache_aware --log-level error --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
    )
    return [python, "-m", "sglang_router.launch_router", "--worker-urls", *replicas, *flags.split()]
