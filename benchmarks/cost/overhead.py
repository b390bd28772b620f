"""CPU, latency and memory, as ratios to the best of the LLM routers in the same round. Needs wrk.

    python -m benchmarks.cost.overhead capq capq-split sglang smg vllm haproxy --plot cost.svg

It leads with the streamed tokens a second that one core can relay.
CPU and memory are summed over a router's processes. If no LLM router is named, ratios are to the best of all.
"""

import argparse
from pathlib import Path
from statistics import median

from benchmarks.cost.replica import EVENTS
from benchmarks.cost.rig import chats, rigs
from benchmarks.plot import bars
from benchmarks.routers import LLM_ROUTERS, NAMES
from benchmarks.size import sized

EVENT = "CPU, streamed event"


def measure(router):
    return {
        "CPU, 1 KB request": router.wrk(chats(80, 1), 64, 1)[0],
        "Latency, one client": router.wrk(chats(80, 1), 1, 1)[1],
        EVENT: router.wrk(chats(80, 1, stream=True), 300, 5)[0] / EVENTS,
        "CPU, 64 KB request": router.wrk(chats(340, 16), 64, 1)[0],
        "Memory": router.memory() / 2**20,
    }


def one_round(routers):
    """Returns the figures, by router."""
    figures = {}
    for name, router in routers.items():
        figures[name] = measure(router)
        print(f"{name:12}", *(f"{key}: {value:.1f};" for key, value in figures[name].items()), flush=True)
    return figures


def ratio(figures, name, key):
    peers = figures.keys() & LLM_ROUTERS or figures
    return figures[name][key] / min(figures[peer][key] for peer in peers)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("routers", nargs="+", choices=NAMES)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--plot", type=Path, help="write an SVG file")
    args = parser.parse_args()
    print("Times are in µs, and memory is in MiB.")
    with rigs({name: (name, ()) for name in args.routers}) as routers:
        for router in sized(routers.values(), ()):
            router.wrk(chats(80, 1), 64, 1)
        rounds = [one_round(routers) for _ in range(args.rounds)]
    keys = sorted(rounds[0][args.routers[0]], key=lambda key: key != EVENT)
    ratios = {
        key: {name: [ratio(each, name, key) for each in rounds] for name in args.routers} for key in keys
    }
    print("\n| |", " | ".join(args.routers), "|")
    rates = (1e6 / median(each[name][EVENT] for each in rounds) for name in args.routers)
    print("| Streamed tokens a second for one core |", " | ".join(f"{rate:,.0f}" for rate in rates), "|")
    for key, row in ratios.items():
        cells = (f"{median(each):.2f} ({min(each):.2f} to {max(each):.2f})" for each in row.values())
        print(f"| {key} |", " | ".join(cells), "|")
    if args.plot:
        medians = {key: {name: median(each) for name, each in row.items()} for key, row in ratios.items()}
        args.plot.write_text(bars(medians))


if __name__ == "__main__":
    main()
