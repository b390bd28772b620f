"""The work that each router gets from eight engine models, as coding agents come to outgrow their caches.

Each agent works through one session after another. Work is the turns that finish in a minute, once all run.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.plot import curves
from benchmarks.routing.workloads import HOST_TOKENS
from benchmarks.size import sized
from capq.config.pools import Timeouts
from capq.sim.broker_router import BrokerRouter
from capq.sim.contest import ROUTERS
from capq.sim.hardware import Hardware
from capq.sim.replay import Replay
from capq.sim.trace import closed_loop, read_trace

AGENTS = sized((16, 32, 48, 64, 96, 128, 192, 256), (1, 2))
FLEETS = {"No cache in host memory": 0, "A host cache of four times the KV memory": HOST_TOKENS}
FROM_S, UNTIL_S = sized((900, 3000), (0, 60))
ENOUGH_TURNS = sized(500, 3)
# The simulator's queue has no timer. The second has the waits in line that the default timer allows.
WITH_TIMER = "capq, 300 s timer"
NAMES = ("capq", WITH_TIMER, "sglang", "llm-d", "lmetric", "dynamo")


def turns_a_minute(trace, name, agents, host_tokens):
    fleet = [Hardware(host_tokens=host_tokens)] * 8
    router = BrokerRouter(fleet, patience_s=Timeouts().queue) if name == WITH_TIMER else ROUTERS[name](fleet)
    requests = Replay(router, fleet).run(closed_loop(read_trace(trace)[1], agents, ENOUGH_TURNS), UNTIL_S)
    return 60 * sum(FROM_S < each.done_at < UNTIL_S for each in requests) / (UNTIL_S - FROM_S)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agents_trace", type=Path)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    panels = {}
    with ProcessPoolExecutor() as processes:
        for title, host_tokens in FLEETS.items():
            print(f"{title}\n{'Agents':18}", *(f"{each:4}" for each in AGENTS))
            runs = {
                name: [
                    processes.submit(turns_a_minute, args.agents_trace, name, n, host_tokens) for n in AGENTS
                ]
                for name in NAMES
            }
            panels[title] = {name: [run.result() for run in own] for name, own in runs.items()}
            for name, figures in panels[title].items():
                print(f"{name:18}", *(f"{each:4.0f}" for each in figures), flush=True)
    if args.plot:
        args.plot.write_text(
            curves(panels, AGENTS, "Turns a minute, by the number of agents. From an engine model.")
        )


if __name__ == "__main__":
    main()
