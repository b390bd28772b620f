"""CPU, latency and memory, as ratios to the best of the LLM routers in the same round. Needs wrk.

    python -m benchmarks.cost.overhead capq capq-split sglang smg vllm haproxy --rounds 3 --plot cost.svg

CPU and memory are summed over a router's processes.
"""

import argparse
from pathlib import Path
from statistics import median

from benchmarks.cost.plot import bars
from benchmarks.cost.replica import EVENTS
from benchmarks.cost.rig import chats, instant_replicas, rig
from benchmarks.routers import LLM_ROUTERS, NAMES


def measure(name):
    with instant_replicas() as replicas, rig(name, replicas) as router:
        router.wrk(chats(80, 1), 64, 1)
        return {
            "CPU, 1 KB request": router.wrk(chats(80, 1), 64, 4)[0],
            "Latency, one client": router.wrk(chats(80, 1), 1, 2)[1],
            "CPU, streamed event": router.wrk(chats(80, 1, stream=True), 300, 7)[0] / EVENTS,
            "CPU, 64 KB request": router.wrk(chats(340, 16), 64, 4)[0],
            "Memory": router.memory() / 2**20,
        }


def one_round(names):
    """Returns the ratios, by figure and then by router."""
    figures = {}
    for name in names:
        figures[name] = measure(name)
        print(f"{name:12}", *(f"{key}: {value:.1f};" for key, value in figures[name].items()), flush=True)
    peers = [figures[name] for name in names if name in LLM_ROUTERS]
    return {
        key: {name: figures[name][key] / min(peer[key] for peer in peers) for name in names}
        for key in peers[0]
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("routers", nargs="+", choices=NAMES)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--plot", type=Path, help="write an SVG file")
    args = parser.parse_args()
    if LLM_ROUTERS.keys().isdisjoint(args.routers):
        parser.error(f"name one of the peers too: {', '.join(LLM_ROUTERS)}")
    print("Times are in µs, and memory is in MiB.")
    rounds = [one_round(args.routers) for _ in range(args.rounds)]
    ratios = {key: {name: [each[key][name] for each in rounds] for name in args.routers} for key in rounds[0]}
    print("\n| |", " | ".join(args.routers), "|")
    for key, row in ratios.items():
        cells = (f"{median(each):.2f} ({min(each):.2f} to {max(each):.2f})" for each in row.values())
        print(f"| {key} |", " | ".join(cells), "|")
    if args.plot:
        medians = {key: {name: median(each) for name, each in row.items()} for key, row in ratios.items()}
        args.plot.write_text(bars(medians))


if __name__ == "__main__":
    main()
