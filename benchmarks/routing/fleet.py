"""Serves engine models over HTTP, on loopback, the way vLLM answers.

An answer is three events (first token, last token, usage), so that a replay can outrun real time.
"""

import argparse
import asyncio
import time

import msgspec
import uvloop
import xxhash
from aiohttp import web

from capq.protocol.acquires import BYTES_PER_TOKEN
from capq.sim.engine import EngineModel, Job
from capq.sim.hardware import Hardware
from capq.sim.workload import BLOCK_TOKENS

MODEL = "model"
BLOCK_BYTES = BLOCK_TOKENS * BYTES_PER_TOKEN


def block_ids(text):
    starts, seed = range(0, len(text) - BLOCK_BYTES + 1, BLOCK_BYTES), 0
    return [seed := xxhash.xxh3_64_intdigest(text[start : start + BLOCK_BYTES], seed) for start in starts]


def event(chat, text, finish=None, **extra):
    content = {"delta": {"content": text}} if chat else {"text": text}
    choices = [] if text is None else [{"index": 0, **content, "finish_reason": finish}]
    kind = "chat.completion.chunk" if chat else "text_completion"
    chunk = {"id": "cmpl-0", "object": kind, "created": 0, "model": MODEL, "choices": choices}
    return b"data: " + msgspec.json.encode(chunk | extra) + b"\n\n"


class Replica:
    def __init__(self, hardware, speed):
        self.engine = EngineModel(hardware)
        self.speed = speed
        self.timer = None

    def now(self):
        return time.monotonic() * self.speed

    def tick(self):
        if self.timer:
            self.timer.cancel()
        self.engine.advance(self.now())
        if run := self.engine.run:
            delay_s = max(0.001, (run.end - self.now()) / self.speed)
            self.timer = asyncio.get_running_loop().call_later(delay_s, self.tick)

    async def generate(self, request):
        body = msgspec.json.decode(await request.read())
        chat = "messages" in body
        text = ("".join(each["content"] for each in body["messages"]) if chat else body["prompt"]).encode()
        prompt = max(1, len(text) // BYTES_PER_TOKEN)
        output = body.get("max_tokens") or body.get("max_completion_tokens") or 16  # SGLang renames it
        first, done = asyncio.Event(), asyncio.Event()
        job = Job(block_ids(text), prompt, output, lambda _: first.set(), lambda _: done.set())
        self.engine.submit(job, self.now())
        self.tick()
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        try:
            await response.prepare(request)  # as in vLLM, headers come before the prefill
            await first.wait()
            await response.write(event(chat, "word"))
            await done.wait()
            usage = {
                "prompt_tokens": prompt,
                "completion_tokens": output,
                "total_tokens": prompt + output,
                "prompt_tokens_details": {"cached_tokens": job.cached},
            }
            last = event(chat, "word", "length") + event(chat, None, usage=usage)
            await response.write_eof(last + b"data: [DONE]\n\n")
        except ConnectionError:
            pass
        finally:
            if not done.is_set():
                self.engine.abort(job, self.now())
                self.tick()
        return response

    async def metrics(self, _):
        engine, labels = self.engine, f'engine="0",model_name="{MODEL}"'
        counters, blocks = engine.counters, engine.hardware.kv_tokens // BLOCK_TOKENS
        cache = f'block_size="{BLOCK_TOKENS}",enable_prefix_caching="True",num_gpu_blocks="{blocks}"'
        return web.Response(
            text=f"vllm:num_requests_running{{{labels}}} {len(engine.running)}\n"
            f"vllm:num_requests_waiting{{{labels}}} {len(engine.waiting)}\n"
            f"vllm:kv_cache_usage_perc{{{labels}}} {1 - engine.free_tokens / engine.hardware.kv_tokens}\n"
            f"vllm:num_preemptions_total{{{labels}}} {counters.preemptions}\n"
            f"vllm:prefix_cache_queries_total{{{labels}}} {counters.prompt_tokens}\n"
            f"vllm:prefix_cache_hits_total{{{labels}}} {counters.cached_tokens}\n"
            f"vllm:external_prefix_cache_hits_total{{{labels}}} {counters.offloaded_tokens}\n"
            f"vllm:cache_config_info{{{cache}}} 1\n"
        )

    async def describe(self, _):
        model = {"id": MODEL, "object": "model", "owned_by": "vllm", "max_model_len": 200_000}
        for_sglang = {"model_path": MODEL, "served_model_name": MODEL, "is_generation": True}
        return web.json_response({"object": "list", "data": [model], **for_sglang})

    async def listen(self, port):
        app = web.Application(client_max_size=1 << 26)
        app.router.add_post("/v1/completions", self.generate)
        app.router.add_post("/v1/chat/completions", self.generate)
        app.router.add_get("/metrics", self.metrics)
        for path in ("health", "v1/models", "get_model_info", "model_info", "get_server_info"):
            app.router.add_get(f"/{path}", self.describe)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ports", type=int, nargs="+", required=True)
    parser.add_argument("--speed", type=float, default=1.0)
    parser.add_argument("--hardware", default="{}")
    args = parser.parse_args()
    for port in args.ports:
        await Replica(msgspec.json.decode(args.hardware, type=Hardware), args.speed).listen(port)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(main())
