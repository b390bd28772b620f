"""What is paid to a provider at 1.3 times the load that a fleet serves: by `max_wait`, and by a fixed count.

A fleet serves the most load at which 90% of requests are on target without a provider. Both rules have capq's
placement inside the fleet, and each is swept over its one setting. Its figures never vary.
"""

import argparse
import math
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

from benchmarks.routing.cases import STOCK, scaled
from benchmarks.routing.most_load import most_load
from benchmarks.routing.workloads import HOST_TOKENS
from benchmarks.size import sized_workload
from capq.sim.broker_router import BrokerRouter
from capq.sim.replay import Replay
from capq.sim.score import LatencyTarget
from capq.sim.spill import FixedCountRouter
from capq.sim.synthetic import chats
from capq.sim.trace import closed_loop, open_loop, read_trace

OVERLOAD = 1.3
SHARES_ON_TARGET = (0.9, 0.95)
MAX_WAITS_S = (0.05, 0.15, 0.3, 0.5, 0.8, 1.1, 1.6, 2.5, 5, 15, math.inf)
CACHED_PRICE = 0.1


class Point(NamedTuple):
    """One run. All but the setting are shares of the whole workload."""

    setting: float
    on_target: float
    requests: float
    tokens: float
    discounted: float  # Its paid tokens, with those that the provider had cached at `CACHED_PRICE`.


def cases(requests, sessions):
    """Gives for each name its fleet, its workload at a load, and the loads to search."""

    def chat(first, count):
        return lambda times: with_names(open_loop(requests[first : first + count], times))

    def agents(first):
        return lambda users: closed_loop(sessions[first:] + sessions[:first], round(users), 30)

    def synthetic(count, **sizes):
        return lambda per_second: with_names(chats(count, per_second=per_second, **sizes))

    times, users = [n / 10 for n in range(5, 37)], range(4, 68, 2)
    short = {"system_tokens": 100, "opening_tokens": 150, "message_tokens": 50, "answer_tokens": 500}
    documents = {"system_prompts": 120, "system_tokens": 20_000, "opening_tokens": 200, "turns": 1.3}
    rates = [n / 4 for n in range(2, 66)]
    return {
        "chat": ([STOCK] * 4, chat(0, 1500), times),
        "agents": ([STOCK] * 8, agents(0), users),
        "synthetic": ([STOCK] * 2, synthetic(700), rates),
        # The rule was not designed on these.
        "chat-mixed": ([scaled(0.6)] * 3 + [scaled(1.2, kv_tokens=250_000)] * 3, chat(3000, 2000), times),
        "agents-host": ([scaled(0.8, host_tokens=HOST_TOKENS)] * 3, agents(112), users),
        "documents": ([STOCK] * 4, synthetic(1000, seed=2, **documents), rates),
        "short-chats": ([scaled(1, max_seqs=32)] * 2, synthetic(500, seed=3, think_s=3, **short), rates),
    }


def with_names(workload):
    """Names each conversation. A real frontend's hashes show which turn a prompt continues, but these do not.

    A user with one turn continues an earlier one if it has all of that one's blocks, and they are several.
    """
    names, named = {}, []
    for number, turns in enumerate(workload, 1):
        blocks = turns[0].blocks if len(turns) == 1 else []
        name = next((names.pop(block) for block in reversed(blocks) if block in names), number)
        if len(blocks) > 1 and blocks[-1] not in names:
            names[blocks[-1]] = name
        named.append([replace(turn, session=name) for turn in turns])
    return named


def measure(setting, router, workload, fleet):
    requests = Replay(router, fleet).run(workload)
    spilled = [each for each in requests if each.is_spilled]
    tokens, paid = (sum(each.turn.prompt + each.turn.output for each in part) for part in (requests, spilled))
    discount = (1 - CACHED_PRICE) * sum(each.cached for each in spilled)
    on_target = sum(map(LatencyTarget().is_met, requests)) / len(requests)
    return Point(setting, on_target, len(spilled) / len(requests), paid / tokens, (paid - discount) / tokens)


def by_max_wait(workload, fleet):
    return [measure(each, BrokerRouter(fleet, max_wait_s=each), workload, fleet) for each in MAX_WAITS_S]


def by_count(workload, fleet):
    """Lowers the count by a sixth at a time from the most that are ever open, until all shares are passed."""
    requests = Replay(BrokerRouter(fleet), fleet).run(workload)
    changes = sorted([(each.sent_at, 1) for each in requests] + [(each.done_at, -1) for each in requests])
    points, count = [], max(accumulate(change for _, change in changes))
    while count and not (points and points[-1].on_target > max(SHARES_ON_TARGET) + 0.02):
        points.append(measure(count, FixedCountRouter(fleet, count), workload, fleet))
        count = count * 5 // 6
    return points


def least_paid(points, on_target, figure):
    """Gives the least of a figure at a share on target, by any run or between two that are neighbours."""
    paid = [getattr(each, figure) for each in points if each.on_target >= on_target]
    for pair in pairwise(points):
        low, high = sorted(pair, key=lambda each: each.on_target)
        if low.on_target < on_target < high.on_target:
            part = (on_target - low.on_target) / (high.on_target - low.on_target)
            paid.append((1 - part) * getattr(low, figure) + part * getattr(high, figure))
    return min(paid, default=math.nan)


def report(ours, theirs):
    for on_target in SHARES_ON_TARGET:
        print(f"  {on_target:.0%} on target:", end="")
        for figure in ("requests", "tokens", "discounted"):
            own, other = (least_paid(points, on_target, figure) for points in (ours, theirs))
            change = own / other - 1 if other else math.nan
            print(f"  {figure} {own:5.1%} against {other:5.1%} ({change:+4.0%})", end="")
        print(flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chat_trace", type=Path)
    parser.add_argument("agents_trace", type=Path)
    parser.add_argument("--only", nargs="+", metavar="CASE")
    parser.add_argument("--runs", action="store_true", help="print every run of the sweeps")
    args = parser.parse_args()
    all_cases = cases(read_trace(args.chat_trace)[0], read_trace(args.agents_trace)[1])
    print("The shares that are paid for, by max_wait against a fixed count. nan: no setting reaches it.")
    for name in args.only or all_cases:
        fleet, workload_at, loads = all_cases[name]
        served = most_load("capq", workload_at, fleet, loads)
        workload = sized_workload(workload_at(OVERLOAD * served))
        alone = measure(0, BrokerRouter(fleet), workload, fleet).on_target
        print(f"{name}: serves a load of {served:g}; at {OVERLOAD} times that, {alone:.0%} are on target")
        ours, theirs = by_max_wait(workload, fleet), by_count(workload, fleet)
        for rule, points in (("max_wait", ours), ("count", theirs)) if args.runs else ():
            for setting, *shares in points:
                print(f"  {rule:8} {setting:5g}", *(f"{share:6.1%}" for share in shares))
        report(ours, theirs)


if __name__ == "__main__":
    main()
