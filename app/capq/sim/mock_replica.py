"""A stand-in for a model server, for `capq demo`. It has a prefix cache, and is slow when that misses."""

from __future__ import annotations

import asyncio
import json
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from aiohttp import web

from capq.sim.block_cache import BlockCache

MODEL = "demo"
CHARS_PER_TOKEN = 4
BLOCK_TOKENS = 16
CACHE_BLOCKS = 2048
PREFILL_S = 0.0005  # for each token that is not cached
DECODE_S = 0.03
MAX_OUTPUT_TOKENS = 2000

_WORDS = "a mock replica has no model so it only strings these few words together one by one".split()  # noqa: SIM905


class MockReplica:
    def __init__(self) -> None:
        self._cache = BlockCache(CACHE_BLOCKS)
        self._prefilling = asyncio.Lock()  # Prompts are prefilled one at a time, as in an engine.

    @asynccontextmanager
    async def serving(self, port: int = 0) -> AsyncIterator[str]:
        """Serves on a loopback port, by default a free one, and yields the URL."""
        app = web.Application(client_max_size=16 << 20)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/chat/completions", self._chat)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", port).start()
            yield f"http://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            with anyio.CancelScope(shield=True):
                await runner.cleanup()

    async def _models(self, _: web.Request) -> web.Response:
        card = {"id": MODEL, "object": "model", "created": 0, "owned_by": "capq"}
        return web.json_response({"object": "list", "data": [card]})

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        try:
            body = await request.json()
            prompt = "".join(f"{message['role']}: {message['content']}\n" for message in body["messages"])
            count = max(1, min(int(body.get("max_tokens") or 20), MAX_OUTPUT_TOKENS))
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
            error = {"message": "expected JSON with a list of `messages`", "type": "invalid_request_error"}
            return web.json_response({"error": error}, status=400)
        usage = await self._prefill(prompt, count)
        words = [f"{word} " for word in random.choices(_WORDS, k=count)]
        if not body.get("stream"):
            await asyncio.sleep(count * DECODE_S)
            message = {"role": "assistant", "content": "".join(words)}
            answer = _answer("chat.completion", "message", message, "length")
            return web.json_response(answer | {"usage": usage})
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        with suppress(ConnectionError):
            await response.prepare(request)
            for word in words:
                chunk = _answer("chat.completion.chunk", "delta", {"content": word}, None)
                await response.write(_event(chunk))
                await asyncio.sleep(DECODE_S)
            last = _answer("chat.completion.chunk", "delta", {}, "length") | {"usage": usage}
            await response.write_eof(_event(last) + b"data: [DONE]\n\n")
        return response

    async def _prefill(self, prompt: str, output_tokens: int) -> dict[str, Any]:
        size, blocks = BLOCK_TOKENS * CHARS_PER_TOKEN, [0]
        for start in range(0, len(prompt) - size + 1, size):
            blocks.append(hash((blocks[-1], prompt[start : start + size])))
        tokens = len(prompt) // CHARS_PER_TOKEN + 1
        async with self._prefilling:
            cached = BLOCK_TOKENS * self._cache.hits(blocks[1:])
            await asyncio.sleep((tokens - cached) * PREFILL_S)
            self._cache.store(blocks[1:])
        return {
            "prompt_tokens": tokens,
            "completion_tokens": output_tokens,
            "total_tokens": tokens + output_tokens,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def _answer(kind: str, key: str, content: dict[str, str], finish_reason: str | None) -> dict[str, Any]:
    choice = {"index": 0, key: content, "finish_reason": finish_reason}
    return {"id": "chatcmpl-demo", "object": kind, "created": 0, "model": MODEL, "choices": [choice]}


def _event(document: dict[str, Any]) -> bytes:
    return f"data: {json.dumps(document)}\n\n".encode()
