"""Does a burst leave too low a limit behind? Output tokens a second on a real vLLM, with capq and without.

    python -m benchmarks.routing.bursts

After each kind of burst, people ask for short answers. They are timed through a capq with no flags,
from the moment that the burst ends, and then directly. The tokens are the engine's own count.
"""

import argparse
import asyncio
import contextlib
import itertools
import tempfile
import time
from pathlib import Path

import aiohttp

from benchmarks.routers import router
from benchmarks.size import sized
from benchmarks.vllm import MODEL, Server
from testbed.sockets import ReservedPort
from testbed.waiting import eventually

SLOTS = 256  # vLLM's default.
# For each: how many requests, the words of each prompt, and its other fields.
BURSTS = {
    "three long prompts, one token each": (3, 620, {"max_tokens": 1}),
    "twelve long prompts, streamed": (12, 400, {"max_tokens": 4, "stream": True}),
    "a hundred short prompts, one token each": (100, 30, {"max_tokens": 1}),
    "scoring, with no output": (8, 500, {"max_tokens": 0, "echo": True, "logprobs": 1}),
    "more than fits in KV memory": (40, 150, {"max_tokens": 30}),
}
_numbers = itertools.count()


async def complete(http, url, words, fields):
    body = {"model": MODEL, "prompt": f"{next(_numbers)}" + " word" * words, "ignore_eos": True, **fields}
    async with http.post(f"{url}/v1/completions", json=body, raise_for_status=True) as answer:
        await answer.read()


async def tokens_per_s(http, url, server, args):
    async def person(streams):
        while True:
            await complete(http, url, 3, {"max_tokens": 30 + next(_numbers) % 30, "stream": streams})

    async def made(since=0):
        return (await server.metrics())["vllm:generation_tokens_total"] - since

    before, began_at = await made(), time.monotonic()
    people = [asyncio.create_task(person(number % 2 == 0)) for number in range(args.people)]
    await asyncio.sleep(args.seconds)
    rate = await eventually(lambda: made(since=before)) / (time.monotonic() - began_at)
    for each in people:
        if not each.cancel():
            each.result()
    while any(await server.load()):
        await asyncio.sleep(sized(0.5, 0.05))
    return rate


async def measure(server, args):
    session = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
    async with aiohttp.ClientSession(**session) as http:
        await tokens_per_s(http, server.url, server, args)  # The engine warms up.
        for name, (count, words, fields) in list(BURSTS.items())[: sized(None, 1)]:
            with router("capq", [server.url], None) as (url,):
                await asyncio.gather(*(complete(http, url, words, fields) for _ in range(count)))
                through = await tokens_per_s(http, url, server, args)
            direct = await tokens_per_s(http, server.url, server, args)
            print(
                f"{name}: {through:.1f} with capq, {direct:.1f} without ({through / direct:.2f})", flush=True
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--people", type=int, default=30)
    parser.add_argument("--seconds", type=float, default=25)
    args = parser.parse_args()
    flags = ["--max-num-batched-tokens", 512, "--kv-cache-memory-bytes", 256 << 20]
    with (
        tempfile.TemporaryDirectory() as logs,
        contextlib.closing(ReservedPort()) as port,
        Server(port, Path(logs, "vllm.log"), core=1, slots=SLOTS, flags=flags) as server,
    ):
        server.wait_until_loaded()
        asyncio.run(measure(server, args))


if __name__ == "__main__":
    main()
