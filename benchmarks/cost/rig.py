"""A router in front of two instant replicas, and what a load on it costs."""

import contextlib
import re
import subprocess
import sys
import tempfile

import psutil

from benchmarks.routers import free_port, router, started
from benchmarks.size import sized
from testbed.outside.programs import require

# What OpenAI's SDK sends. A gateway in front adds an id that never repeats.
SDK_HEADERS = {
    "accept": "application/json",
    "accept-encoding": "gzip, deflate",
    "content-type": "application/json",
    "user-agent": "AsyncOpenAI/Python 2.8.0",
    "x-stainless-arch": "x64",
    "x-stainless-lang": "python",
    "x-stainless-os": "Linux",
    "x-stainless-package-version": "2.8.0",
    "x-stainless-read-timeout": "600",
    "x-stainless-retry-count": "0",
    "x-stainless-runtime": "CPython",
}
CLOCK_TICK_S = 0.01  # The kernel counts CPU time in these, so a very short load may show none.
KEY = "a-key-for-the-benchmark"
HEADER_FLAGS = [
    flag
    for name, value in {**SDK_HEADERS, "authorization": f"Bearer {KEY}"}.items()
    for flag in ("-H", f"{name}: {value}")
]

# Each request opens with one of 1,000 texts and ends with a new one, like a chat's next turn.
SCRIPT = """
local n = 0
local middle = string.rep('{"role":"user","content":"' .. string.rep("lorem ipsum ", %d) .. '"},', %d)
request = function()
  n = n + 1
  wrk.headers["x-request-id"] = "gateway-" .. n
  return wrk.format("POST", "/v1/chat/completions", nil,
    '{"model":"m","stream":%s,"messages":[{"role":"user","content":"chat ' .. n %% 1000 .. '"},'
    .. middle .. '{"role":"user","content":"turn ' .. n .. '"}]}')
end
"""


def chats(words, messages, *, stream=False):
    """A script for wrk."""
    return SCRIPT % (words, messages, str(stream).lower())


class Rig:
    def __init__(self, url, processes):
        self.url = url
        self._processes = processes

    def cpu_s(self):
        return sum(sum(process.cpu_times()[:2]) for process in self._processes)

    def memory(self):
        return sum(process.memory_info().rss for process in self._processes)

    def wrk(self, script, clients, seconds):
        """Returns the microseconds of CPU for each request, and the median latency."""
        flags = ["-t1", f"-c{sized(clients, 1)}", f"-d{sized(seconds, 1)}s", "--timeout", "30s", "--latency"]
        report, cpu_us = self._load("wrk", [*flags, self.url, "-s"], script)
        if "Non-2xx" in report or "Socket errors" in report:
            sys.exit(f"Requests failed:\n{report}")
        median, unit = re.search(r"50%\s+([\d.]+)(\w+)", report).groups()
        requests = int(re.search(r"(\d+) requests in", report)[1])
        return cpu_us / requests, float(median) * {"us": 1, "ms": 1e3, "s": 1e6}[unit]

    def h2load(self, flags, body, seconds):
        """Returns the microseconds of CPU for each request; None if the router does not serve them."""
        flags = [*flags, sized(f"-D{seconds}", "-n64")]
        report, cpu_us = self._load("h2load", [*flags, f"{self.url}/v1/chat/completions", "-d"], body)
        served, *others = map(int, re.findall(r"(\d+) [2-5]xx", report))
        return cpu_us / served if served and not any(others) else None

    def _load(self, program, arguments, text):
        """The last argument is a file that holds `text`."""
        with tempfile.NamedTemporaryFile("w") as file:
            file.write(text)
            file.flush()
            before = self.cpu_s()
            report = subprocess.check_output(
                [require(program), *HEADER_FLAGS, *arguments, file.name], text=True, stderr=subprocess.STDOUT
            )
            return report, max(CLOCK_TICK_S, self.cpu_s() - before) * 1e6


@contextlib.contextmanager
def instant_replicas():
    """Yields their URLs."""
    ports = [free_port(), free_port()]
    with started([sys.executable, "-m", "benchmarks.cost.replica", *ports], ports[-1]):
        yield [f"http://127.0.0.1:{port}" for port in ports]


@contextlib.contextmanager
def rig(name, replicas, flags=(), capacity=1000):
    me = psutil.Process()
    others = me.children(recursive=True)
    with router(name, replicas, capacity, flags=flags) as (url,):
        yield Rig(url, [each for each in me.children(recursive=True) if each not in others])


@contextlib.contextmanager
def rigs(routers):
    """Starts several at once, given each one's name and flags, so that they can be loaded in short turns.

    A machine's speed drifts within minutes, so only figures of the same round can be compared.
    """
    with contextlib.ExitStack() as stack:
        yield {
            label: stack.enter_context(rig(name, stack.enter_context(instant_replicas()), flags))
            for label, (name, flags) in routers.items()
        }
