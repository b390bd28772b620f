"""How long a shuffled batch with shared prefixes takes, in the order of its file and in capq's.

The engines are a model, whose caches together hold a quarter of the prefixes. Its figures never vary.
"""

import random
import struct

from benchmarks.size import sized
from capq.batches.order import order
from capq.protocol.messages import BATCH_PRIORITY
from capq.sim.broker_router import BrokerRouter
from capq.sim.hardware import Hardware
from capq.sim.replay import Replay
from capq.sim.workload import Turn, chain

PREFIXES, PREFIX_TOKENS, BLOCK_TOKENS = 20, 4000, 125
OPEN_LINES = 64


def shuffled_lines(count, output_tokens, seed=0):
    rng, lines = random.Random(seed), []
    for _ in range(count):
        prefix = chain(range(PREFIX_TOKENS // BLOCK_TOKENS), rng.randrange(PREFIXES))
        prompt, output = PREFIX_TOKENS + rng.randint(20, 120), rng.randint(1, 2 * output_tokens)
        lines.append(Turn(0.0, prefix, prompt, output, streaming=False, priority=BATCH_PRIORITY))
    return lines


def in_capqs_order(lines, replicas):
    keys = [("", struct.pack(f"<{len(line.blocks)}q", *line.blocks)) for line in lines]
    return [lines[index] for index in order(keys, replicas)]


def seconds_for(lines, replicas):
    fleet = [
        Hardware(kv_tokens=PREFIXES * PREFIX_TOKENS // 4 // replicas, block_tokens=BLOCK_TOKENS)
    ] * replicas
    requests = Replay(BrokerRouter(fleet), fleet).run([], background=[iter(lines)] * OPEN_LINES)
    return max(each.done_at for each in requests)


def main():
    for replicas, output_tokens in ((1, 100), (2, 20), (2, 100), (4, 100)):
        lines = shuffled_lines(sized(1000, 10), output_tokens)
        as_given, ordered = (
            seconds_for(lines, replicas),
            seconds_for(in_capqs_order(lines, replicas), replicas),
        )
        print(
            f"{replicas} replicas, answers of {output_tokens} tokens: {as_given:.0f} s as given,"
            f" {ordered:.0f} s ordered ({ordered / as_given:.2f}x)"
        )


if __name__ == "__main__":
    main()
