"""Runs many seeds of the simulation of a worker, or replays one with its trace."""

import argparse
import contextlib
import gc
import sys
import time
import traceback

from tests.worker_simulation.census import Census
from tests.worker_simulation.mutants import MUTANTS
from tests.worker_simulation.world import World


def replay(seed):
    world = World(seed)
    try:
        world.run()
    finally:
        print(world.scenario, world.trace(), sep="\n", flush=True)


def search(seeds):
    gc.freeze()  # Else the collector walks the imported modules again and again.
    census = Census()
    for passed, seed in enumerate(seeds):
        world = World(seed)
        try:
            census.add(world, world.run())
        except Exception:
            traceback.print_exc(limit=-3)
            sys.exit(f"Seed {seed} failed, after {passed} passed. Replay it with --seed {seed}")
    print(f"{census}\n{len(seeds)} seeds passed in {time.process_time():.0f} s of CPU time")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.worker_simulation", description=__doc__)
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--seeds", type=int, default=1000, help="run this many (default: %(default)s)")
    length.add_argument("--seed", type=int, help="replay this one, and print its trace")
    parser.add_argument("--first", type=int, default=0, help="the seed to start from")
    parser.add_argument("--mutant", choices=MUTANTS, help="put this shortcut in first")
    options = parser.parse_args()

    with MUTANTS[options.mutant].planted() if options.mutant else contextlib.nullcontext():
        if options.seed is not None:
            replay(options.seed)
        else:
            search(range(options.first, options.first + options.seeds))


if __name__ == "__main__":
    main()
