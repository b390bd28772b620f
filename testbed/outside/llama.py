"""A real llama.cpp server with a small model."""

import tempfile
from pathlib import Path

from scripts.cache import MODEL_NAME as MODEL
from testbed.outside.programs import require, require_model
from testbed.outside.servers import EngineServer
from testbed.sockets import LOOPBACK

CONTEXT_TOKENS_PER_SLOT = 4096

# With its default pool of HTTP threads, a burst of requests can starve /health.
_FLAGS = ["--no-webui", "--cache-ram", 256, "--threads", 1, "--threads-batch", 1, "--threads-http", 32]


class LlamaRouter(EngineServer):
    """It starts a server for each of `models` on demand. All are the small model."""

    def __init__(self, port, log, models, flags=()):
        super().__init__(port, log)
        folder = Path(tempfile.mkdtemp(prefix="llama-", dir=log.parent))
        for name in models:
            (folder / f"{name}.gguf").symlink_to(require_model())
        command = [require("llama-server"), "--models-dir", folder, "--offline", "--ctx-size", 4096]
        command += ["--host", LOOPBACK, "--port", port.number, *_FLAGS, *flags]
        self._launch(command, {"OMP_NUM_THREADS": "1", "LLAMA_CACHE": folder / "cache"})

    @property
    def loads(self):
        """How many servers it has started."""
        return self.log.read_text(errors="replace").count("spawning server instance with name")

    async def loaded_models(self):
        cards = (await self.get("/v1/models")).json()["data"]
        return [card["id"] for card in cards if card["status"]["value"] == "loaded"]


class LlamaServer(EngineServer):
    """With `slots` of None it has its default: four slots that share one context."""

    def __init__(self, port, slots, log, flags=()):
        super().__init__(port, log)
        self.slots = slots
        self.context_tokens = CONTEXT_TOKENS_PER_SLOT
        command = [require("llama-server"), "--model", require_model(), "--alias", MODEL, *_FLAGS]
        command += ["--host", LOOPBACK, "--port", port.number, "--metrics"]
        command += ["--parallel", slots, "--ctx-size", slots * CONTEXT_TOKENS_PER_SLOT] if slots else []
        self._launch([*command, *flags], {"OMP_NUM_THREADS": "1"})

    async def load(self):
        """How many requests it is running, and how many wait inside it."""
        metrics = await self.metrics()
        return int(metrics["llamacpp:requests_processing"]), int(metrics["llamacpp:requests_deferred"])

    async def longest_answer(self):
        """The most tokens that any slot has generated for its latest request."""
        slots = (await self.get("/slots")).json()
        return max(progress["n_decoded"] for slot in slots for progress in slot.get("next_token", ()))
