"""Sends a workload to routers over HTTP, and records what each request met. Times are in model seconds."""

import asyncio
import itertools
import random
import re
import time

import aiohttp
import msgspec

from benchmarks.routing.fleet import BLOCK_BYTES, MODEL
from capq.protocol.acquires import BYTES_PER_TOKEN
from capq.sim.score import SimulatedRequest
from capq.sim.workload import BLOCK_TOKENS

BLOCKS_PER_MESSAGE = 4
TIMEOUT_S = 1800

_FILLER = "".join(random.Random(0).choices("etaoinshrdlu   ", k=1 << 20))
_USAGE = re.compile(rb'"(cached|completion)_tokens":\s*(\d+)')
_unique = itertools.count()


def block_text(block):
    mixed = block * 0x9E3779B97F4A7C15 % (1 << 64)
    start = mixed % (len(_FILLER) - BLOCK_BYTES)
    return f"{mixed:016x}" + _FILLER[start : start + BLOCK_BYTES - 16]


def request_body(turn, chat):
    parts = [block_text(block) for block in turn.blocks]
    parts.append(block_text(next(_unique))[: turn.prompt % BLOCK_TOKENS * BYTES_PER_TOKEN] or "?")
    body = {"model": MODEL}
    if chat:
        roles = itertools.cycle(["user", "assistant"])
        body["messages"] = [
            {"role": next(roles), "content": "".join(parts[start : start + BLOCKS_PER_MESSAGE])}
            for start in range(0, len(parts), BLOCKS_PER_MESSAGE)
        ]
    else:
        body["prompt"] = "".join(parts)
    body |= {"max_tokens": turn.output, "stream": True, "stream_options": {"include_usage": True}}
    return msgspec.json.encode(body)


async def replay(workload, urls, speed, *, chat, session_ids):
    """Sends the workload. Requests take the routers in turn, as behind a plain TCP balancer."""
    requests, routers = [], itertools.cycle(urls)
    path = "/v1/chat/completions" if chat else "/v1/completions"

    def now():
        return time.monotonic() * speed

    async def send(http, turn):
        body, headers = request_body(turn, chat), {"content-type": "application/json"}
        if session_ids and turn.session:
            headers["x-session-id"] = str(turn.session)
        request, answer = SimulatedRequest(turn, len(requests), now()), b""
        requests.append(request)
        try:
            async with http.post(next(routers) + path, data=body, headers=headers) as response:
                async for data in response.content.iter_any():
                    answer += data
                    if b"word" in answer:
                        request.first_token_at = min(request.first_token_at, now())
        except (aiohttp.ClientError, TimeoutError):
            return
        usage = {name: int(count) for name, count in _USAGE.findall(answer)}
        if b"[DONE]" in answer and usage.get(b"completion") == turn.output:
            request.done_at, request.cached = now(), usage[b"cached"]

    async def user(http, turns):
        for turn in turns:
            await asyncio.sleep(turn.delay_s / speed)
            await send(http, turn)

    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    timeout = aiohttp.ClientTimeout(total=TIMEOUT_S / speed)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as http:
        await asyncio.gather(*(user(http, turns) for turns in workload))
    return requests
