"""The fewest GPUs that keep 90% of first tokens within 10 s, for 24 models whose requests come in bursts.

The traffic is synthetic, and the engines are a model that wakes in 3 s. Its figures never vary.
"""

import argparse
import math
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from capq.sim.hardware import Hardware
from capq.sim.score import LatencyTarget
from capq.sim.swapping import fewest_gpus
from capq.sim.synthetic import bursts

# name: (chats that start in a second, tokens of an answer, sleepers on each GPU)
CASES = {
    "chats": (2.0, 250, 8),
    "chats, 4 to a GPU": (2.0, 250, 4),
    "quiet chats": (0.5, 250, 8),
    "reasoning": (1.0, 1000, 8),
}


def measure(seconds, seed, name):
    per_second, answer_tokens, per_gpu = CASES[name]
    workload = bursts(seconds=seconds, per_second=per_second, answer_tokens=answer_tokens, seed=seed)
    gpus, scores, sizings = fewest_gpus(workload, Hardware(), per_gpu, LatencyTarget(10, math.inf), 0.9)
    cells = [
        f"{rule} {sizings[rule].replicas} GPUs, p99 {score.first_token_s(0.99):.1f} s"
        for rule, score in scores.items()
    ]
    return f"{name} (p99 on {gpus} GPUs): {'; '.join(cells)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3600, help="of traffic")
    parser.add_argument("--seed", type=int, default=10)
    options = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        for line in pool.map(partial(measure, options.seconds, options.seed), CASES):
            print(line, flush=True)


if __name__ == "__main__":
    main()
