"""The mock vLLM in a process of its own, which takes a real one's place in a benchmark's small run."""

import asyncio
import sys

from testbed.engines.base import tokens_of
from testbed.engines.vllm import MockVllm
from testbed.outside.vllm import VllmServer

TOKEN_S = 0.005


class StandInVllm(VllmServer):
    """It ignores `core` and `flags`."""

    def _defaults(self):
        return [sys.executable, "-m", __name__, self.port.number, self.slots], {}


async def serve(port, slots):
    async with MockVllm(port=port, slots=slots, token_s=TOKEN_S) as engine:
        # vLLM has this route with --enable-scale-out.
        engine.routes["POST /v1/chat/completions/render"] = lambda job: {"token_ids": tokens_of(job.json)}
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(serve(*map(int, sys.argv[1:3])))
