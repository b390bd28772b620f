"""Replays a trace through real routers to engine models, over HTTP. Each router takes 35 to 90 s.

Times are in model seconds, 10 to 25 times faster than the clock, so a router's own delay counts that
many times over. Compare figures only within one run, on an idle machine.
"""

import argparse
import json
import math
import sys
from pathlib import Path

import msgspec
import uvloop

from benchmarks.routers import NAMES, free_port, router, started
from benchmarks.routing.users import replay
from benchmarks.routing.workloads import AGENTS, CHATS, host_tokens, named
from benchmarks.size import sized_workload
from capq.sim.hardware import Hardware
from capq.sim.score import LatencyTarget, score
from capq.sim.trace import read_trace


def contest(name, workload, speed, args):
    ports = [free_port() for _ in range(args.replicas)]
    hardware = json.dumps({"host_tokens": host_tokens(args.workload)} | json.loads(args.hardware))
    fleet = [sys.executable, "-m", "benchmarks.routing.fleet", "--speed", speed, "--hardware", hardware]
    capacity = msgspec.json.decode(args.hardware, type=Hardware).max_seqs
    with (
        started([*fleet, "--ports", *ports], ports[-1]),
        router(name, [f"http://127.0.0.1:{port}" for port in ports], capacity, args.copies) as urls,
    ):
        sending = replay(
            workload, urls, speed, chat=not args.completions, session_ids=not args.no_session_ids
        )
        requests = uvloop.run(sending)
    if all(request.done_at == math.inf for request in requests):
        sys.exit(f"{name} served no request")
    return score(requests, LatencyTarget())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("workload", choices=[*CHATS, *AGENTS])
    parser.add_argument("routers", nargs="+", choices=NAMES)
    parser.add_argument("--replicas", type=int, default=8)
    parser.add_argument("--hardware", default="{}", help="JSON: fields of capq.sim.hardware.Hardware")
    parser.add_argument("--copies", type=int, default=1, help="routers side by side")
    parser.add_argument("--completions", action="store_true", help="send prompts, not messages")
    parser.add_argument("--no-session-ids", action="store_true")
    args = parser.parse_args()
    workload, speed = named(args.workload, *read_trace(args.trace))
    for name in args.routers:
        figures = contest(name, sized_workload(workload), speed, args).figures()
        print(f"{name:18}", *(f"{key}={value}" for key, value in figures.items()), flush=True)


if __name__ == "__main__":
    main()
