"""Instructions that `capq serve` runs for a request and for a streamed event. Needs valgrind, wrk and h2load.

    python -m benchmarks.cost.instructions [--profiles FOLDER] [CASE...]

A count hardly depends on the machine's load, so it shows what a change has added. It leaves out the kernel,
and all threads but the event loop's. The store's writes come by the clock, so valgrind would swell them.
"""

import argparse
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.cost.features import BODY, BUDGET, HTTP2, TENANT
from benchmarks.cost.replica import EVENTS
from benchmarks.cost.rig import Rig, chats, instant_replicas
from benchmarks.routers import CAPQ, SETTLE_S, free_port, started
from benchmarks.size import sized
from testbed.outside.programs import require

SECONDS, CLIENTS = sized(5, 0.1), 16
STREAMS = 20  # With more, a process under valgrind would fall behind, and read several events at once.
# For each: capq's flags, and a load that gives the instructions of one unit, in millionths.
CASES = {
    "1kb": ([], lambda rig: rig.wrk(chats(80, 1), CLIENTS, SECONDS)[0]),
    "64kb": ([], lambda rig: rig.wrk(chats(340, 16), CLIENTS, SECONDS)[0]),
    "event": ([], lambda rig: rig.wrk(chats(80, 1, stream=True), STREAMS, 7)[0] / EVENTS),
    "http2": ([], lambda rig: rig.h2load(HTTP2, BODY, SECONDS)),
    "tenant": (TENANT, lambda rig: rig.wrk(chats(80, 1), CLIENTS, SECONDS)[0]),
    "budget": (BUDGET, lambda rig: rig.wrk(chats(80, 1), CLIENTS, SECONDS)[0]),
}


class CountingRig(Rig):
    """Counts instructions in place of seconds, without those that the process runs while it is idle."""

    def __init__(self, url, pid, profile):
        self.url, self._pid, self._profile = url, str(pid), profile
        self._total = self._idle_rate = 0
        self._control("--instr=on")
        before, began_at = self.cpu_s(), time.monotonic()
        time.sleep(SECONDS)
        self._idle_rate = (self.cpu_s() - before) / (time.monotonic() - began_at)

    def cpu_s(self):
        self._control("--dump")
        dumps = self._profile.parent.glob(f"{self._profile.name}.*-01")
        dump = max(dumps, key=lambda each: int(each.suffix[1:].removesuffix("-01")))
        self._total += int(re.search(r"^totals: (\d+)", dump.read_text(), re.MULTILINE)[1])
        dump.replace(self._profile)
        return self._total - self._idle_rate * time.monotonic()

    def _control(self, order):
        subprocess.run([require("callgrind_control"), order, self._pid], check=True, capture_output=True)


def count(case, replicas, folder):
    (flags, load), port, profile = CASES[case], free_port(), folder / case
    valgrind = [
        require("valgrind"),
        "--tool=callgrind",
        "--instr-atstart=no",
        "--separate-threads=yes",
        f"--callgrind-out-file={profile}",
    ]
    serve = ["serve", *replicas, "--capacity", 1000, "--port", port, "--broker-port", 0, "--admin-port", 0]
    with started([*valgrind, *CAPQ, *serve, *flags], port) as process:
        time.sleep(SETTLE_S)
        load(Rig(f"http://127.0.0.1:{port}", []))  # It opens connections, and fills caches.
        return load(CountingRig(f"http://127.0.0.1:{port}", process.pid, profile)) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument(
        "--profiles", type=Path, help="where to leave each case's file for callgrind_annotate"
    )
    args = parser.parse_args()
    os.environ["PYTHONHASHSEED"] = "0"
    with instant_replicas() as replicas, tempfile.TemporaryDirectory() as scratch:
        for case in args.cases or CASES:
            print(f"{case:8}{count(case, replicas, args.profiles or Path(scratch)):10,.0f}", flush=True)


if __name__ == "__main__":
    main()
