"""What an endless batch costs other requests, and how much it gets done. Its figures never vary.

The engines are a model. The idle share is the part of their time that the other requests, run alone, do not
spend on prefill or on reading their KV memory.
"""

import argparse
import itertools
import math
import random
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean

from benchmarks.routing.workloads import named
from benchmarks.size import sized, sized_workload
from capq.protocol.messages import PRIORITIES
from capq.sim.broker_router import BrokerRouter
from capq.sim.hardware import Hardware
from capq.sim.replay import Replay
from capq.sim.score import LatencyTarget, score
from capq.sim.trace import closed_loop, read_trace
from capq.sim.workload import BLOCK_TOKENS, Turn, chain

FLEET = [Hardware()] * 8
OPEN_LINES = sized(1100, 4)  # More than the fleet has slots.
IDLE_RUN_S = sized(40.0, 10.0)


def endless_batch(priority, prompt_tokens):
    """Makes clients that each send unrelated lines, one after another."""

    def lines(client):
        rng = random.Random(client)
        for number in itertools.count():
            prompt = 50 + int(prompt_tokens * rng.uniform(0.25, 1.75))
            blocks = chain(range(prompt // BLOCK_TOKENS), rng.getrandbits(60))
            delay_s, output = 0.0 if number else 0.01 * client, 1 + int(250 * rng.expovariate(1))
            yield Turn(delay_s, blocks, prompt, output, streaming=False, priority=PRIORITIES[priority])

    return [lines(client) for client in range(OPEN_LINES)]


def work_s(request):
    hardware, turn = FLEET[0], request.turn
    decode_s = hardware.kv_read_s * (turn.prompt + turn.output / 2) * turn.output
    return hardware.compute_s(request.cached, turn.prompt - request.cached) + decode_s


def token_gap_s(requests):
    long = [each for each in requests if each.turn.output > 10 and each.done_at < math.inf]
    return fmean((each.done_at - each.first_token_at) / each.turn.output for each in long)


def run(workload, batch=(), until=math.inf):
    """Gives the other requests, and the batch's work a second until the last of them was sent."""
    requests = Replay(BrokerRouter(FLEET), FLEET).run(workload, until, background=batch)
    others = [each for each in requests if not each.turn.priority]
    start_s, end_s = (0.0, others[-1].sent_at) if others else (until / 2, until)
    done = [each for each in requests if each.turn.priority and start_s <= each.done_at <= end_s]
    return others, sum(map(work_s, done)) / (end_s - start_s)


def measure(workloads, prompt_tokens, priorities, name):
    alone, _ = run(workloads[name])
    idle_share = 1 - sum(map(work_s, alone)) / alone[-1].sent_at / len(FLEET)
    _, idle_work = run([], endless_batch("batch", prompt_tokens), IDLE_RUN_S)
    base = score(alone, LatencyTarget())
    lines = [f"{name}: {base.on_target:.1%} on target alone, and an idle share of {idle_share:.0%}"]
    for priority in priorities:
        others, work = run(workloads[name], endless_batch(priority, prompt_tokens))
        own = score(others, LatencyTarget())
        lines.append(
            f"  {priority:6}first token mean {own.mean_first_token_s / base.mean_first_token_s:.2f}x,"
            f" p99 {own.first_token_s(0.99) / base.first_token_s(0.99):.2f}x;"
            f" on target {100 * (own.on_target - base.on_target):+.1f} points;"
            f" gap {token_gap_s(others) / token_gap_s(alone):.2f}x;"
            f" {work / idle_work / idle_share:.1%} of the idle work"
        )
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", type=Path)
    parser.add_argument("agents", type=Path)
    parser.add_argument("--prompt-tokens", type=int, default=2000, help="the mean of the batch's lines")
    parser.add_argument("--priority", choices=["batch", "low"], action="append", help="default: both")
    options = parser.parse_args()
    requests, sessions = read_trace(options.chats)[0], read_trace(options.agents)[1]
    workloads = {
        "chat-light": sized_workload(named("chat-light", requests, sessions)[0]),
        "24 agents": sized_workload(closed_loop(sessions, 24, 30)),
    }
    each = partial(measure, workloads, options.prompt_tokens, options.priority or ["batch", "low"])
    with ProcessPoolExecutor() as pool:
        print(*pool.map(each, workloads), sep="\n")


if __name__ == "__main__":
    main()
