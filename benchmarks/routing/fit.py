"""Tries each fitted constant of placement at other values, on the fitting cases. Needs CAPQ_BUILD=plain.

A figure is the geometric mean, over those cases, of the mean first token, the mean time to finish and the
requests for each that is on target. It is a ratio to today's constants, so less is better. Replays are
chaotic, so move a constant only for more than 1%, and then run this again.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from unittest.mock import patch

from benchmarks.routing.cases import fitting_cases
from benchmarks.size import sized, sized_workload
from capq.broker.core.placement import fitted
from capq.config.form import is_compiled
from capq.sim.contest import contest
from capq.sim.trace import read_trace

CONSTANTS = [name for name in vars(fitted) if name.isupper()]
FACTORS = sized((0.5, 2.0), (2.0,))


def figure(traces, name, factor):
    cases = fitting_cases(read_trace(traces[0])[0], read_trace(traces[1])[1])
    with patch.object(fitted, name, getattr(fitted, name) * factor):
        scores = [contest("capq", sized_workload(workload), fleet) for _, workload, fleet in cases]
    return geometric_mean(
        each
        for score in scores
        for each in (score.mean_first_token_s, score.mean_finish_s, 1 / score.on_target)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chat_trace", type=Path)
    parser.add_argument("agents_trace", type=Path)
    parser.add_argument("--only", nargs="+", choices=CONSTANTS, default=CONSTANTS)
    args = parser.parse_args()
    if is_compiled():
        parser.error("it patches the broker, so it needs CAPQ_BUILD=plain")
    with ProcessPoolExecutor() as processes:
        start = partial(processes.submit, figure, (args.chat_trace, args.agents_trace))
        today = start(CONSTANTS[0], 1.0)
        trials = {name: [start(name, factor) for factor in FACTORS] for name in args.only}
        print(f"{'':28}", *(f"x{factor:<4g}" for factor in FACTORS))
        for name, figures in trials.items():
            ratios = (f"{each.result() / today.result():.3f}" for each in figures)
            print(f"{name:19}{getattr(fitted, name):9g}", *ratios, flush=True)


if __name__ == "__main__":
    main()
