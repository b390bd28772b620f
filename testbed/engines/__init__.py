"""In-process mocks of vLLM, Ollama, llama.cpp and SGLang, each doing what the real engine does.

    async with MockVllm(slots=2) as engine:
        engine.hold(after=1)  # every answer stops after one token
        ...  # send three requests to engine.url
        await engine.until(running=2, waiting=1)
        engine.release()

tests/real/test_engine_contract.py holds them to the real programs.
To script a replica byte by byte, use testbed.replica.
"""

from testbed.engines.base import MODEL, MockEngine
from testbed.engines.device import MockDevice
from testbed.engines.llama_cpp import MockLlamaCpp
from testbed.engines.ollama import MockOllama
from testbed.engines.scheduler import text_of
from testbed.engines.sglang import MockSglang
from testbed.engines.vllm import MockVllm

__all__ = [
    "MODEL",
    "MockDevice",
    "MockEngine",
    "MockLlamaCpp",
    "MockOllama",
    "MockSglang",
    "MockVllm",
    "text_of",
]
