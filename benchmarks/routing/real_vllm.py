"""Chats on two real vLLM servers whose caches are too small for them: first tokens and cache hits.

    python -m benchmarks.routing.real_vllm capq sglang --people 20 --turns 20

Each router gets empty caches and the same people, for the same time. Hits are the engines' own counts.
vLLM leaves them out of `usage`, as it does by default.
`scripts/install-programs` installs the engine and the model.
"""

import argparse
import asyncio
import contextlib
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path
from random import Random

import aiohttp

from benchmarks.routers import NAMES, router
from benchmarks.routing.workloads import WORDS
from benchmarks.vllm import MODEL, Server
from testbed.sockets import ReservedPort

SLOTS = 4
RAMP_S = 20
CONTEXT_TOKENS = 1024
KV_BYTES_PER_TOKEN = 46_080  # Of this model, in float32.
QUERIES, HITS = "vllm:prefix_cache_queries_total", "vllm:prefix_cache_hits_total"


async def first_token_s(http, url, messages):
    body = {"model": MODEL, "messages": messages, "stream": True, "max_tokens": 2, "temperature": 0}
    body["stream_options"] = {"include_usage": True}
    sent_at, times_s = time.monotonic(), []
    async with http.post(f"{url}/v1/chat/completions", json=body, raise_for_status=True) as answer:
        async for line in answer.content:
            if line.startswith(b"data: {"):  # vLLM sends its first event with the first token.
                times_s.append(time.monotonic() - sent_at)
    return times_s[0]


async def person(http, url, number, until, args):
    """Holds one chat after another, and returns the time to each first token."""
    random, messages, times_s = Random(number), [], []
    await asyncio.sleep(number * RAMP_S / args.people)
    while time.monotonic() < until:
        if not messages or len(messages) >= 2 * args.turns:
            text = " ".join(random.choices(WORDS, k=random.randint(args.words * 2 // 3, args.words * 4 // 3)))
            messages = [{"role": "user", "content": f"{text}\nWhich word comes first?"}]
        times_s.append(await first_token_s(http, url, messages))
        # The replies are fixed, so that every router is sent the same prompts.
        messages += [{"role": "assistant", "content": "River."}, {"role": "user", "content": "And next?"}]
        await asyncio.sleep(args.think * random.uniform(0.2, 1.8))
    return times_s


async def counts(servers):
    totals = Counter()
    for server in servers:
        metrics = await server.metrics()
        totals.update({name: metrics[name] for name in (QUERIES, HITS)})
    return totals


async def contest(name, servers, args):
    for server in servers:
        (await server.post("/reset_prefix_cache")).raise_for_status()
    before = await counts(servers)
    with router(name, [server.url for server in servers], SLOTS) as (url,):
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as http:
            until = time.monotonic() + args.seconds
            people = await asyncio.gather(*(person(http, url, n, until, args) for n in range(args.people)))
            took_s = time.monotonic() - until + args.seconds
    times_s, counted = sorted(each for own in people for each in own), await counts(servers) - before
    return {
        "turns_a_minute": round(60 * len(times_s) / took_s, 1),
        "first_token_mean_s": round(statistics.fmean(times_s), 2),
        **{f"first_token_p{p}_s": round(times_s[len(times_s) * p // 100], 2) for p in (50, 90)},
        "first_token_max_s": round(times_s[-1], 1),
        "prompt_tokens": int(counted[QUERIES]),
        "cache_hits": round(counted[HITS] / counted[QUERIES], 3),
    }


async def contests(args):
    flags = [
        "--max-model-len",
        CONTEXT_TOKENS,
        "--kv-cache-memory-bytes",
        args.kv_tokens * KV_BYTES_PER_TOKEN,
    ]
    with contextlib.ExitStack() as stack:
        logs, servers = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for core in range(2):
            port = stack.enter_context(contextlib.closing(ReservedPort()))
            server = Server(port, logs / str(core), core=core, slots=SLOTS, flags=flags)
            servers.append(stack.enter_context(server))
        async with aiohttp.ClientSession() as http:
            for server in servers:  # An engine's first request is slow.
                await server.until_loaded()
                await first_token_s(http, server.url, [{"role": "user", "content": " ".join(WORDS * 20)}])
        for name in args.routers:
            figures = await contest(name, servers, args)
            print(f"{name:18}", *(f"{key}={value}" for key, value in figures.items()), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("routers", nargs="+", choices=NAMES)
    parser.add_argument("--seconds", type=float, default=110, help="for each router")
    parser.add_argument("--kv-tokens", type=int, default=2560, help="in each engine's cache")
    parser.add_argument("--people", type=int, default=10)
    parser.add_argument("--turns", type=int, default=8, help="in each chat")
    parser.add_argument("--words", type=int, default=450, help="in a chat's first message, on average")
    parser.add_argument("--think", type=float, default=4, help="mean seconds between turns")
    asyncio.run(contests(parser.parse_args()))


if __name__ == "__main__":
    main()
