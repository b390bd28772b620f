"""Multi-turn chats on real llama.cpp servers: time to first token, and the engines' own cached-token counts.

    python -m benchmarks.routing.llama_cpp capq capq-round-robin sglang

Each router gets new servers and the same chats. `scripts/install-programs` installs the engine and the model.
"""

import argparse
import asyncio
import contextlib
import json
import statistics
import tempfile
import time
from pathlib import Path
from random import Random

import aiohttp

from benchmarks.routers import NAMES, router
from benchmarks.routing.workloads import WORDS
from testbed.outside.llama import MODEL, LlamaServer
from testbed.sockets import ReservedPort

SLOTS = 2


async def ask(http, url, messages):
    """Returns the reply, the time to its first token, and the tokens that were cached and computed."""
    body = {"model": MODEL, "messages": messages, "stream": True, "max_tokens": 12, "temperature": 0}
    sent_at, first_token_s, events = time.monotonic(), None, []
    async with http.post(f"{url}/v1/chat/completions", json=body, raise_for_status=True) as answer:
        async for line in answer.content:
            if line.startswith(b"data: {"):
                first_token_s = first_token_s or time.monotonic() - sent_at
                events.append(json.loads(line.removeprefix(b"data: ")))
    reply = "".join(choice["delta"].get("content") or "" for event in events for choice in event["choices"])
    return reply, first_token_s, events[-1]["timings"]["cache_n"], events[-1]["timings"]["prompt_n"]


async def person(http, url, number, args, results):
    random = Random(number)
    for _ in range(args.chats):
        text = " ".join(random.choices(WORDS, k=random.randint(args.words // 2, args.words * 3 // 2)))
        messages = [{"role": "user", "content": f"{text}\nWhich word comes first?"}]
        for _ in range(args.turns):
            await asyncio.sleep(random.expovariate(1 / args.think))
            reply, *result = await ask(http, url, messages)
            results.append(result)
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "And next?"}]


async def contest(name, args):
    with contextlib.ExitStack() as stack:
        logs, results = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        ports = [stack.enter_context(contextlib.closing(ReservedPort())) for _ in range(args.replicas)]
        servers = [stack.enter_context(LlamaServer(port, SLOTS, logs / f"{port.number}")) for port in ports]
        for server in servers:
            await server.until_loaded()
        (url,) = stack.enter_context(router(name, [server.url for server in servers], SLOTS))
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as http:
            await asyncio.gather(*(person(http, url, number, args, results) for number in range(args.people)))
    first_tokens_s, cached, computed = zip(*results, strict=True)
    return {
        "requests": len(results),
        "first_token_mean_s": round(statistics.fmean(first_tokens_s), 3),
        "first_token_p50_s": round(statistics.median(first_tokens_s), 3),
        "cached_tokens": sum(cached),
        "computed_tokens": sum(computed),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("routers", nargs="+", choices=NAMES)
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--people", type=int, default=4)
    parser.add_argument("--chats", type=int, default=2, help="for each person, one after the other")
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--words", type=int, default=300, help="in a chat's first message, on average")
    parser.add_argument("--think", type=float, default=0.5, help="mean seconds between turns")
    args = parser.parse_args()
    for name in args.routers:
        figures = asyncio.run(contest(name, args))
        print(f"{name:18}", *(f"{key}={value}" for key, value in figures.items()), flush=True)


if __name__ == "__main__":
    main()
