"""Sockets that answer probes as idle vLLM servers do, with a page of metrics of the usual size."""

import asyncio
import json
from functools import partial

import uvloop

from testbed.traffic import MODEL

MODELS = json.dumps({"data": [{"id": MODEL, "owned_by": "vllm"}]}).encode()
LABELS = 'engine="0",model_name="meta-llama/Llama-3.1-8B-Instruct"'
GAUGES = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
COUNTERS = (
    "num_preemptions",
    "prefix_cache_queries",
    "prefix_cache_hits",
    "prompt_tokens",
    "generation_tokens",
)
HISTOGRAMS = "".join(
    f'vllm:request_{kind}_seconds_bucket{{{LABELS},le="{bound}.0"}} 0.0\n'
    for kind in range(22)
    for bound in range(22)
)


def metrics_page(number):
    lines = [
        f"process_start_time_seconds {number}.0",
        'vllm:cache_config_info{num_gpu_blocks="28125",block_size="16"} 1.0',
        *(f"vllm:{name}{{{LABELS}}} 0.0" for name in GAUGES),
        *(f"vllm:{name}_total{{{LABELS}}} {number}.0" for name in COUNTERS),
    ]
    return "\n".join([*lines, HISTOGRAMS]).encode()


class Engine(asyncio.Protocol):
    def __init__(self, metrics):
        self.metrics = metrics

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        body = self.metrics if data.startswith(b"GET /metrics") else MODELS
        self.transport.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))
        self.transport.close()


def serve_engines(count, pipe):
    """Sends their URLs down the pipe, and serves for ever."""

    async def serve():
        loop = asyncio.get_running_loop()
        engines = [
            await loop.create_server(partial(Engine, metrics_page(number)), "127.0.0.1", 0)
            for number in range(count)
        ]
        pipe.send([f"http://127.0.0.1:{engine.sockets[0].getsockname()[1]}" for engine in engines])
        await asyncio.Event().wait()

    uvloop.run(serve())
