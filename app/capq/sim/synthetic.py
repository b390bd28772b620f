"""Generates workloads from a random seed."""

from __future__ import annotations

import random

from capq.sim.workload import BLOCK_TOKENS, Turn, Workload, chain


def chats(
    count: int = 500,
    *,
    per_second: float = 2.0,
    system_prompts: int = 4,
    system_tokens: int = 2000,
    opening_tokens: int = 6000,
    message_tokens: int = 400,
    answer_tokens: int = 250,
    turns: float = 4.0,
    think_s: float = 10.0,
    streaming: bool = True,
    seed: int = 0,
) -> Workload:
    """Generates conversations that start at random and share a few system prompts. Sizes and times are means.

    An opening message may bring a document with it, so its size has a long tail.
    """
    rng = random.Random(seed)
    workload, start_s = [], 0.0
    for number in range(count):
        start_s += rng.expovariate(per_second)
        system = chain(range(system_tokens // BLOCK_TOKENS), count + rng.randrange(system_prompts))
        prompt = system_tokens + 1 + int(opening_tokens * min(rng.lognormvariate(-0.72, 1.2), 15))
        delay_s, user = start_s, list[Turn]()
        while not user or rng.random() > 1 / turns:
            own = chain(range(prompt // BLOCK_TOKENS - len(system)), number)
            output = 1 + int(answer_tokens * rng.expovariate(1))
            user.append(Turn(delay_s, system + own, prompt, output, streaming=streaming))
            prompt += output + int(message_tokens * rng.expovariate(1))
            delay_s = think_s * rng.expovariate(1)
        workload.append(user)
    return workload
