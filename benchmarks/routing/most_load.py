"""The most load that each router serves on eight engine models, with 90% of requests on target."""

import argparse
from functools import partial
from pathlib import Path

from benchmarks.routing.workloads import HOST_TOKENS
from benchmarks.size import sized_workload
from capq.sim.contest import ROUTERS, contest
from capq.sim.hardware import Hardware, Reports
from capq.sim.trace import closed_loop, open_loop, read_trace

ON_TARGET = 0.9
CHAT_REQUESTS = 3000


def most_load(router, workload_at, fleet, loads):
    """Bisects a list of rising loads. It gives None if even the first is too much."""
    served, too_much = -1, len(loads)
    while too_much - served > 1:
        middle = (served + too_much) // 2
        if contest(router, sized_workload(workload_at(loads[middle])), fleet).on_target >= ON_TARGET:
            served = middle
        else:
            too_much = middle
    return loads[served] if served >= 0 else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chat_trace", type=Path)
    parser.add_argument("agents_trace", type=Path)
    parser.add_argument("--routers", nargs="+", choices=ROUTERS, default=list(ROUTERS))
    args = parser.parse_args()
    requests = read_trace(args.chat_trace)[0][:CHAT_REQUESTS]
    recorded_per_s = 1000 * len(requests) / (requests[-1].timestamp - requests[0].timestamp)
    agents = partial(closed_loop, read_trace(args.agents_trace)[1], turns_each=30)
    kinds = {
        "chat_requests_per_s": (
            lambda per_s: open_loop(requests, per_s / recorded_per_s),
            0,
            [n / 2 for n in range(1, 32)],
        ),
        "agents": (agents, 0, range(2, 64, 2)),
        "agents_with_host_memory": (agents, HOST_TOKENS, range(2, 128, 2)),
    }
    for router in args.routers:
        print(f"{router:14}", end="")
        for name, (workload_at, host_tokens, loads) in kinds.items():
            fleet = [Hardware(host_tokens=host_tokens, reports=Reports.COUNTERS)] * 8
            print(f" {name}={most_load(router, workload_at, fleet, loads)}", end="", flush=True)
        print()


if __name__ == "__main__":
    main()
