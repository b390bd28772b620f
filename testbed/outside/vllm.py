"""A real vLLM server on one CPU core, with a small model."""

import os
from pathlib import Path

from scripts.cache import MODEL_NAME as MODEL
from scripts.cache import VLLM_ENVIRONMENT, VLLM_MODEL
from testbed.outside.programs import require_folder
from testbed.outside.servers import PythonEngineServer
from testbed.sockets import LOOPBACK

CONTEXT_TOKENS = 2048
# A shared prefix shorter than this never hits the cache.
BLOCK_TOKENS = 128

_MAIN = Path(__file__).resolve().parents[2] / "scripts/vllm_main.py"
_FLAGS = [
    *("--served-model-name", MODEL, "--host", LOOPBACK, "--max-model-len", CONTEXT_TOKENS),
    # With eager execution and a given cache size, it skips the warm-up.
    *("--enforce-eager", "--kv-cache-memory-bytes", 512 << 20, "--gpu-memory-utilization", 0.1),
    # Few processors have instructions for bfloat16, and the others are slow at it.
    *("--dtype", "float32"),
]
_ENVIRONMENT = {
    "VLLM_SERVER_DEV_MODE": 1,
    "VLLM_ENABLE_RESPONSES_API_STORE": 1,
    # It reaches no other host, and listens on loopback alone.
    "HF_HUB_OFFLINE": 1,
    "VLLM_NO_USAGE_STATS": 1,
    "DO_NOT_TRACK": 1,
    "VLLM_HOST_IP": LOOPBACK,
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": LOOPBACK,
    "UCX_NET_DEVICES": "lo",
    "UCX_TLS": "tcp,self,sm",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": 1,
    # The model runs inside EngineCore, as on one GPU. Else the CPU build starts a worker process too.
    "VLLM_ENABLE_V1_MULTIPROCESSING": 0,
    "VLLM_CACHE_ROOT": VLLM_ENVIRONMENT / "cache",
}


class VllmServer(PythonEngineServer):
    """`core` counts among the cores that this process may use. Dev mode and the Responses store are on."""

    context_tokens = CONTEXT_TOKENS

    def __init__(self, port, log, *, core=0, **settings):
        self._core = core
        super().__init__(port, log, **settings)

    def signal_engine_core(self, number, rank=0):
        """Signals the child that schedules and runs the model."""
        self._changed = True
        cores = [process for process in self.processes() if "EngineCore" in "".join(process.cmdline()[:1])]
        sorted(cores, key=lambda process: process.cmdline()[0])[rank].send_signal(number)

    def signal_all(self, number):
        """Signals every process, as when its container is frozen."""
        self._changed = True
        for process in self.processes():
            process.send_signal(number)

    async def load(self):
        """How many sequences it is running, and how many wait inside it."""
        metrics = await self.metrics()
        return int(metrics["vllm:num_requests_running"]), int(metrics["vllm:num_requests_waiting"])

    def _defaults(self):
        python, cores = require_folder(VLLM_ENVIRONMENT) / "bin/python", sorted(os.sched_getaffinity(0))
        command = ["taskset", "--cpu-list", cores[self._core % len(cores)], python, "-P", _MAIN]
        command += ["serve", require_folder(VLLM_MODEL), *_FLAGS]
        command += ["--port", self.port.number, "--max-num-seqs", self.slots]
        return command, _ENVIRONMENT | {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}
