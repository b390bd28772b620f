"""The sweep: capq beside the best published rule, over many fleets and workloads. Its figures never vary.

Run it after any change to placement: a gain on one row is often a loss on another.
"""

import argparse
from pathlib import Path
from statistics import geometric_mean

from benchmarks.routing.cases import cases
from benchmarks.routing.perfect import contest_with_perfect_knowledge
from benchmarks.size import sized_workload
from capq.config.form import is_compiled
from capq.sim.contest import FLOOR, contest
from capq.sim.routers import BASELINES
from capq.sim.trace import read_trace


def times_s(score):
    return score.mean_first_token_s, score.first_token_s(0.99), score.mean_finish_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chat_trace", type=Path)
    parser.add_argument("agents_trace", type=Path)
    parser.add_argument("--only", nargs="+", metavar="CASE")
    parser.add_argument("--rule", choices=BASELINES, help="default: the best for each figure")
    parser.add_argument("--perfect", action="store_true", help="compare with capq that sees into every cache")
    args = parser.parse_args()
    if args.perfect and is_compiled():
        parser.error("--perfect patches the broker, so it needs CAPQ_BUILD=plain")
    other = "perfect" if args.perfect else args.rule or "the best rule"
    print(f"capq's mean first token and the floor, in seconds. Then capq over {other}:")
    print("first token (mean, p99) and finish (mean). Then the share on target of each.")
    all_ratios = []
    for name, workload, fleet in cases(read_trace(args.chat_trace)[0], read_trace(args.agents_trace)[1]):
        if args.only and name not in args.only:
            continue
        workload = sized_workload(workload)
        ours, floor = contest("capq", workload, fleet), contest(FLOOR, workload, fleet)
        if args.perfect:
            others = [contest_with_perfect_knowledge(workload, fleet)]
        else:
            others = [contest(each, workload, fleet) for each in ([args.rule] if args.rule else BASELINES)]
        best_s = map(min, zip(*map(times_s, others), strict=True))
        all_ratios.append([a / b for a, b in zip(times_s(ours), best_s, strict=True)])
        seconds = f"{ours.mean_first_token_s:6.2f} {floor.mean_first_token_s:6.2f}"
        shares = f"{ours.on_target:6.0%} {max(each.on_target for each in others):4.0%}"
        print(f"{name:19}{seconds}  ", *(f"{ratio:.2f}" for ratio in all_ratios[-1]), shares, flush=True)
    print(
        f"{'geometric mean':34}", *(f"{geometric_mean(each):.2f}" for each in zip(*all_ratios, strict=True))
    )


if __name__ == "__main__":
    main()
