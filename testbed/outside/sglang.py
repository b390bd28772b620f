"""A real SGLang server on the CPU, with a small model, in a network namespace of its own."""

import os
import subprocess
from pathlib import Path

import httpx

from scripts.cache import MODEL_NAME as MODEL
from scripts.cache import SGLANG_PACKAGES, VLLM_ENVIRONMENT, VLLM_MODEL
from testbed.outside.programs import require, require_folder, skip_or_fail
from testbed.outside.servers import PythonEngineServer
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


class SglangServer(PythonEngineServer):
    health_path = "/ready"
    context_tokens = CONTEXT_TOKENS

    def start_as(self, role, beside=None):
        """Starts it anew for prefill or decode, in the network namespace of the server `beside`."""
        flags = ["--disaggregation-mode", role, "--disaggregation-transfer-backend", "nixl"]
        flags += ["--disaggregation-decode-retraction-backup", "cpu_tensor"] * (role == "decode")
        self.start(flags, beside and {"CAPQ_SGLANG_BESIDE": beside._process.pid})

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

    def _defaults(self):
        python, model = require_folder(VLLM_ENVIRONMENT) / "bin/python", require_folder(VLLM_MODEL)
        require_folder(SGLANG_PACKAGES)
        if subprocess.call([require("unshare"), "--net", *["--user"] * bool(os.geteuid()), "true"]):
            skip_or_fail("SGLang needs a network namespace, which this user may not make")
        command = [python, "-P", _MAIN, "--model-path", model, *_FLAGS]
        return [*command, "--port", self.port.number, "--max-running-requests", self.slots], _ENVIRONMENT
