"""A real SGLang server on the CPU, with a small model, in a network namespace of its own."""

import json
import os
import subprocess
from pathlib import Path

import httpx

from scripts.cache import MODEL_NAME as MODEL
from scripts.cache import SGLANG_PACKAGES, VLLM_ENVIRONMENT, VLLM_MODEL
from testbed.outside.programs import EngineServer, require, require_folder, skip_or_fail
from testbed.sockets import LOOPBACK
from testbed.waiting import PATIENCE_S

CONTEXT_TOKENS = 2048
ADMIN_KEY = "the-key-of-its-control-routes"

_MAIN = Path(__file__).resolve().parents[2] / "scripts/sglang_main.py"
_FLAGS = [
    *("--served-model-name", MODEL, "--host", LOOPBACK, "--context-length", CONTEXT_TOKENS),
    *("--max-total-tokens", 8192, "--enable-metrics", "--admin-api-key", ADMIN_KEY),
    # Plain PyTorch, since its own kernels for the CPU need instructions that few processors have.
    *("--device", "cpu", "--dtype", "float32", "--attention-backend", "torch_native"),
    *("--sampling-backend", "pytorch", "--grammar-backend", "none", "--disable-overlap-schedule"),
    *("--load-snapshot-publish-interval", 1),  # The usual 15 steps can take a busy CPU many seconds.
    *("--log-requests", "--log-requests-level", 2),
    "--sleep-on-idle",  # Else its scheduler keeps a core busy.
]
_ENVIRONMENT = {
    "PYTHONPATH": SGLANG_PACKAGES,
    "SGLANG_CACHE_DIR": SGLANG_PACKAGES / "cache",
    "SGLANG_USE_CPU_ENGINE": 1,
    "SGLANG_HOST_IP": LOOPBACK,
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
    "UCX_TLS": "tcp,self,sm",
    "HF_HUB_OFFLINE": 1,
    "DO_NOT_TRACK": 1,
    "TORCHDYNAMO_DISABLE": 1,
    "OMP_NUM_THREADS": 1,
}


class SglangServer(EngineServer):
    """`flags` and `env` come after the defaults, and so override them. A flag's value may be a dict."""

    health_path = "/ready"
    start_patience_s = 400

    def __init__(self, port, log, *, slots=4, flags=(), env=None):
        super().__init__(port, log)
        self.slots = slots
        self.context_tokens = CONTEXT_TOKENS
        self._python = require_folder(VLLM_ENVIRONMENT) / "bin/python"
        self._model = require_folder(VLLM_MODEL)
        require_folder(SGLANG_PACKAGES)
        if subprocess.call([require("unshare"), "--net", *["--user"] * bool(os.geteuid()), "true"]):
            skip_or_fail("SGLang needs a network namespace, which this user may not make")
        self.start(flags, env)

    @property
    def is_as_new(self):
        """Whether it runs with the default flags and environment, and has had no signal."""
        return self.is_running and not self._changed

    def start(self, flags=(), env=None):
        """Kills it if it runs, and starts it on the same port. It does not wait."""
        self._changed = bool(flags or env)
        command = [self._python, "-P", _MAIN, "--model-path", self._model, *_FLAGS]
        command += ["--port", self.port.number, "--max-running-requests", self.slots]
        command += [json.dumps(flag) if isinstance(flag, dict) else flag for flag in flags]
        self._launch(command, _ENVIRONMENT | (env or {}))

    async def restart(self, flags=(), env=None):
        """Restarts it with these in place of the last run's `flags` and `env`, and waits for it."""
        self.start(flags, env)
        await self.until_loaded()

    def start_as(self, role, beside=None):
        """Starts it anew for prefill or decode, in the network namespace of the server `beside`."""
        flags = ["--disaggregation-mode", role, "--disaggregation-transfer-backend", "nixl"]
        flags += ["--disaggregation-decode-retraction-backup", "cpu_tensor"] * (role == "decode")
        self.start(flags, beside and {"CAPQ_SGLANG_BESIDE": beside._process.pid})

    def signal(self, number):
        """Signals the API server."""
        self._changed = True
        super().signal(number)

    def signal_scheduler(self, number):
        """Signals the child that schedules and runs the model."""
        self._changed = True
        (scheduler,) = [each for each in self.processes() if "scheduler" in "".join(each.cmdline()[:1])]
        scheduler.send_signal(number)

    async def control(self, path, **fields):
        """Posts to one of the routes that need its admin's key."""
        async with httpx.AsyncClient(timeout=PATIENCE_S, trust_env=False, verify=False) as client:
            headers = {"authorization": f"Bearer {ADMIN_KEY}"}
            (await client.post(self.url + path, json=fields, headers=headers)).raise_for_status()

    async def load(self):
        """How many sequences it is running, and how many wait inside it."""
        (load,) = (await self.get("/v1/loads")).json()["loads"]
        return load["num_running_reqs"], load["num_waiting_reqs"]
