"""A real llama.cpp server with a small model."""

from scripts.cache import MODEL_NAME as MODEL
from testbed.outside.programs import EngineServer, require, require_model
from testbed.sockets import LOOPBACK

CONTEXT_TOKENS_PER_SLOT = 4096


class LlamaServer(EngineServer):
    def __init__(self, port, slots, log, flags=()):
        super().__init__(port, log)
        self.slots = slots
        self.context_tokens = CONTEXT_TOKENS_PER_SLOT
        command = [require("llama-server"), "--model", require_model(), "--alias", MODEL, "--no-webui"]
        command += ["--host", LOOPBACK, "--port", port.number, "--metrics", "--cache-ram", 256]
        command += ["--parallel", slots, "--ctx-size", slots * CONTEXT_TOKENS_PER_SLOT]
        # With its default pool of HTTP threads, a burst of requests can starve /health.
        command += ["--threads", 1, "--threads-batch", 1, "--threads-http", 32]
        self._launch([*command, *flags], {"OMP_NUM_THREADS": "1"})

    async def load(self):
        """How many requests it is running, and how many wait inside it."""
        metrics = await self.metrics()
        return int(metrics["llamacpp:requests_processing"]), int(metrics["llamacpp:requests_deferred"])

    async def longest_answer(self):
        """The most tokens that any slot has generated for its latest request."""
        slots = (await self.get("/slots")).json()
        return max(progress["n_decoded"] for slot in slots for progress in slot.get("next_token", ()))
