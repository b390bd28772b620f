"""Generates workloads from a random seed."""

from __future__ import annotations

import random
from dataclasses import replace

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


def bursts(
    models: int = 24,
    *,
    seconds: float = 1800.0,
    per_second: float = 2.0,
    skew: float = 1.2,
    burst_chats: float = 8.0,
    burst_s: float = 20.0,
    answer_tokens: int = 250,
    seed: int = 0,
) -> Workload:
    """Generates chats for models of long-tailed popularity. Each model's chats start in bursts.

    The model of rank n gets a part of `per_second` chats that is proportional to 1 / n ** `skew`.
    """
    rng, workload = random.Random(seed), list[list[Turn]]()
    shares = [rank**-skew for rank in range(1, models + 1)]
    for number, share in enumerate(shares):
        bursts_per_s, starts = per_second * share / sum(shares) / burst_chats, list[float]()
        at = rng.expovariate(bursts_per_s)
        while at < seconds:
            size = 1 + int(rng.expovariate(1 / (burst_chats - 0.5)))
            starts += [at + burst_s * rng.random() for _ in range(size)]
            at += rng.expovariate(bursts_per_s)
        users = chats(
            len(starts), opening_tokens=1500, answer_tokens=answer_tokens, turns=2.0, seed=rng.getrandbits(32)
        )
        for start_s, user in zip(starts, users, strict=True):
            turns = [
                replace(each, blocks=chain(each.blocks, number), model=f"model-{number}") for each in user
            ]
            workload.append([replace(turns[0], delay_s=start_s), *turns[1:]])
    return sorted(workload, key=lambda user: user[0].delay_s)
