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

from benchmarks.size import sized
from scripts import cache
from testbed.outside.programs import require

# name: what to install from PyPI, the module to run, and its flags
LLM_ROUTERS = {
    "sglang": ("sglang-router==0.3.2", "sglang_router.launch_router", ""),
    "smg": ("smg==1.13.0", "smg.launch_router", "--load-monitor-interval 1"),
    "vllm": ("vllm-router==0.1.17", "vllm_router.launch_router", ""),
}
NAMES = ("capq", "capq-split", "capq-least-loaded", "capq-round-robin", *LLM_ROUTERS, "haproxy")
PEERS = Path(os.environ.get("CAPQ_PEERS", cache.FOLDER / "peers"))
CAPQ = [sys.executable, "-m", "capq.cli"]
START_S = 60
SETTLE_S = sized(5, 0.3)  # for the first probes, and a new broker's recovery window


_given_ports = set()


def free_port():
    """Never gives a port twice, as the kernel may while nothing listens on it yet."""
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        if port not in _given_ports:
            _given_ports.add(port)
            return port


@contextlib.contextmanager
def started(command, port):
    """Runs a command until the block ends, which starts once it listens on `port`."""
    with tempfile.TemporaryFile("w+") as log, tempfile.TemporaryDirectory() as state:
        options = {"stdout": log, "stderr": log, "env": os.environ | {"XDG_STATE_HOME": state}}
        process = subprocess.Popen(list(map(str, command)), start_new_session=True, **options)
        try:
            deadline = time.monotonic() + START_S
            while not _listens(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command} did not start: {log.read()[-1500:]}")
                time.sleep(0.05)
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextlib.contextmanager
def router(name, replicas, capacity, copies=1, flags=()):
    """Yields the URLs of `copies` routers side by side. capq's share one broker; a peer's share nothing."""
    ports, broker = [free_port() for _ in range(copies)], free_port()
    is_split = name == "capq-split" or (name.startswith("capq") and copies > 1)
    placement = name.removesuffix("-split").partition("-")[2] or "cache-aware"
    pool = [*replicas, "--admin-port", 0, "--set", f"defaults.placement={placement}"]
    pool += ["--capacity", capacity] if capacity else []
    with contextlib.ExitStack() as stack:
        if is_split:
            stack.enter_context(started([*CAPQ, "broker", *pool, "--port", broker], broker))
        for port in ports:
            listen = ["--host", "127.0.0.1", "--port", port]
            if name == "haproxy":
                command = _haproxy(replicas, capacity, port, stack)
            elif name in LLM_ROUTERS:
                command = [*_llm_router(name, replicas), *listen]
            elif is_split:
                command = [*CAPQ, "frontend", "--broker", f"127.0.0.1:{broker}", *listen]
            else:
                command = [*CAPQ, "serve", *pool, "--broker-port", broker, *listen]
            stack.enter_context(started([*command, *flags], port))
        time.sleep(SETTLE_S)
        yield [f"http://127.0.0.1:{port}" for port in ports]


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _llm_router(name, replicas):
    """Returns a peer's command, and installs the peer from PyPI on first use."""
    requirement, module, own_flags = LLM_ROUTERS[name]
    home = PEERS / requirement
    python = home / "bin" / "python"
    if not (home / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([python, "-I", "-m", "pip", "install", "-q", requirement], check=True)
        (home / "ready").touch()
    metrics = f"--prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
    flags = f"--policy cache_aware --log-level error {metrics} {own_flags}"
    return [python, "-m", module, "--worker-urls", *replicas, *flags.split()]


def _haproxy(replicas, capacity, port, stack):
    lines = ["global", "maxconn 9000", "defaults", "mode http", "http-reuse always", "option http-no-delay"]
    lines += [f"timeout {timer} 1h" for timer in ("connect", "client", "server", "queue")]
    lines += ["listen front", f"bind 127.0.0.1:{port}", "balance leastconn"]
    lines += [
        f"server r{n} {url.removeprefix('http://')} maxconn {capacity} check"
        for n, url in enumerate(replicas)
    ]
    config = Path(stack.enter_context(tempfile.TemporaryDirectory()), "haproxy.cfg")
    config.write_text("\n".join(lines) + "\n")
    return [require("haproxy"), "-f", config]
