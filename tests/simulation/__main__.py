"""Runs many seeds, or replays one with its trace."""

import argparse
import contextlib
import gc
import itertools
import math
import sys
import time
import traceback

from tests.simulation.mutants import MUTANTS
from tests.simulation.world import world_of


def replay(seed):
    world = world_of(seed)
    try:
        world.run()
    finally:
        print(world.timeline.trace(), flush=True)


def search(seeds, minutes):
    gc.freeze()  # else the collector walks the imported modules again and again
    started_at, passed = time.monotonic(), 0
    for seed in seeds:
        if time.monotonic() - started_at > 60 * minutes:
            break
        try:
            world_of(seed).run()
        except Exception:
            traceback.print_exc(limit=-3)
            sys.exit(f"Seed {seed} failed, after {passed} passed. Replay it with --seed {seed}")
        passed += 1
        if passed % 10_000 == 0:
            print(f"{passed} so far", flush=True)
    print(f"{passed} seeds passed in {time.process_time():.0f} s of CPU time")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--seeds", type=int, default=1000, help="run this many (default: %(default)s)")
    length.add_argument("--minutes", type=float, help="run for this long")
    length.add_argument("--seed", type=int, help="replay this one, and print its trace")
    parser.add_argument("--first", type=int, default=0, help="the seed to start from")
    parser.add_argument("--mutant", choices=MUTANTS, help="put this shortcut in first")
    options = parser.parse_args()

    with MUTANTS[options.mutant]() if options.mutant else contextlib.nullcontext():
        if options.seed is not None:
            replay(options.seed)
        elif options.minutes:
            search(itertools.count(options.first), options.minutes)
        else:
            search(range(options.first, options.first + options.seeds), math.inf)


if __name__ == "__main__":
    main()
