"""A real llama.cpp server with a small model."""

import os
import subprocess

import httpx

from testbed.outside.programs import require, require_model
from testbed.sockets import LOOPBACK
from testbed.waiting import PATIENCE_S, eventually

MODEL = "smol"
CONTEXT_TOKENS_PER_SLOT = 4096


class LlamaServer:
    def __init__(self, port, slots, log):
        self.url = f"http://{port.address}"
        self.slots = slots
        self._log = log
        command = [require("llama-server"), "--model", require_model(), "--alias", MODEL, "--no-webui"]
        command += ["--host", LOOPBACK, "--port", port.number, "--metrics", "--cache-ram", 256]
        command += ["--parallel", slots, "--ctx-size", slots * CONTEXT_TOKENS_PER_SLOT]
        # With its default pool of HTTP threads, a burst of requests can starve /health.
        command += ["--threads", 1, "--threads-batch", 1, "--threads-http", 32]
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [str(part) for part in command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | {"OMP_NUM_THREADS": "1"},
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    async def until_loaded(self):
        async def loaded():
            assert self._process.poll() is None, self._log.read_text()
            try:
                return (await self._get("/health")).is_success
            except httpx.TransportError:
                return False

        await eventually(loaded, timeout=60)

    async def load(self):
        """How many requests it is running, and how many wait inside it."""
        lines = (await self._get("/metrics")).text.splitlines()
        metrics = dict(line.split() for line in lines if not line.startswith("#"))
        return int(metrics["llamacpp:requests_processing"]), int(metrics["llamacpp:requests_deferred"])

    async def longest_answer(self):
        """The most tokens that any slot has generated for its latest request."""
        slots = (await self._get("/slots")).json()
        return max(progress["n_decoded"] for slot in slots for progress in slot.get("next_token", ()))

    async def _get(self, path):
        async with httpx.AsyncClient(timeout=PATIENCE_S, trust_env=False, verify=False) as client:
            return await client.get(self.url + path)
