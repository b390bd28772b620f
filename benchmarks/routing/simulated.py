"""capq beside the published rules, over many fleets and workloads. The same input gives the same figures.

Run it after any change to placement: a gain on one row is often a loss on another.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from benchmarks.routing.workloads import AGENTS, CHATS, named
from capq.sim.contest import contest
from capq.sim.engine import Hardware
from capq.sim.routers import BASELINES
from capq.sim.synthetic import chats
from capq.sim.trace import closed_loop, open_loop, read_trace

USUAL = Hardware()
ON_A_CPU = Hardware(30_000, 2, 512, step_s=0.03, prefill_s=5e-3, attention_s=1e-7, kv_read_s=2e-6)


def scaled(times, **changes):
    costs = ("step_s", "prefill_s", "attention_s", "kv_read_s")
    return replace(USUAL, **{cost: getattr(USUAL, cost) * times for cost in costs}, **changes)


def changed(workload, **changes):
    return [[replace(turn, **changes) for turn in turns] for turns in workload]


def cases(requests, sessions):
    for name in (*CHATS, *AGENTS):
        yield name, named(name, requests, sessions)[0], [USUAL] * 8
    yield "chat-later", open_loop(requests[3000:], 2.2), [USUAL] * 8
    yield "chat-4-replicas", open_loop(requests[2000:4000]), [USUAL] * 4
    yield "chat-24-replicas", open_loop(requests[:4000], 6.5), [USUAL] * 24
    yield (
        "chat-fast",
        open_loop(requests[2000:5000], 4.5),
        [scaled(0.5, kv_tokens=1_500_000, step_tokens=2048)] * 6,
    )
    yield (
        "chat-mixed",
        open_loop(requests[1000:3500], 1.8),
        [scaled(0.6)] * 3 + [scaled(1.8, kv_tokens=250_000)] * 4,
    )
    yield "chat-no-streams", changed(open_loop(requests[:3000], 2), streaming=False), [USUAL] * 8
    yield "agents-light", closed_loop(sessions[150:], 20, 40), [USUAL] * 8
    yield "agents-no-ids", changed(closed_loop(sessions[100:], 48, 30), session=0), [USUAL] * 8
    yield "agents-80", closed_loop(sessions[70:], 80, 25), [USUAL] * 8
    yield "agents-slow", closed_loop(sessions[130:], 40, 30), [scaled(1.3, kv_tokens=250_000)] * 10
    yield "agents-crowded", closed_loop(sessions[150:], 36, 40), [scaled(0.8, kv_tokens=350_000)] * 4
    yield "agents-no-streams", changed(closed_loop(sessions, 48, 30), streaming=False), [USUAL] * 8
    yield "synthetic", chats(600, per_second=8), [USUAL] * 8
    sizes = {"system_prompts": 2, "system_tokens": 12_000, "opening_tokens": 500}
    yield "system-prompts", chats(600, per_second=10, **sizes), [USUAL] * 8
    sizes = {"system_prompts": 120, "system_tokens": 20_000, "opening_tokens": 200}
    yield "documents", chats(1500, per_second=10, turns=1.3, **sizes), [USUAL] * 8
    sizes = {"system_tokens": 100, "opening_tokens": 150, "message_tokens": 50}
    yield "short-chats", chats(800, per_second=60, think_s=3, **sizes), [USUAL] * 2
    sizes = {"system_tokens": 600, "opening_tokens": 1000, "answer_tokens": 100}
    yield "two-slots-on-cpus", chats(300, per_second=0.025, think_s=30, **sizes), [ON_A_CPU] * 4


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chat_trace", type=Path)
    parser.add_argument("agents_trace", type=Path)
    parser.add_argument("--only", nargs="+", metavar="CASE")
    parser.add_argument("--rules", nargs="+", choices=BASELINES, default=["sglang"])
    args = parser.parse_args()
    print("capq's first token (mean, p99) and finish (mean) in seconds; then the same as ratios to each rule")
    for name, workload, fleet in cases(read_trace(args.chat_trace)[0], read_trace(args.agents_trace)[1]):
        if args.only and name not in args.only:
            continue
        ours = times_s(contest("capq", workload, fleet))
        cells = [f"{seconds:6.2f}" for seconds in ours]
        for rule in args.rules:
            theirs = times_s(contest(rule, workload, fleet))
            cells += [f"  {rule}", *(f"{a / b:.2f}" for a, b in zip(ours, theirs, strict=True))]
        print(f"{name:18}", *cells, flush=True)


def times_s(score):
    return score.mean_first_token_s, score.first_token_s(0.99), score.mean_finish_s


if __name__ == "__main__":
    main()
