"""The vLLM that benchmarks start. A real one is slow to start, so a small run gets a mock."""

from benchmarks.size import sized
from testbed.engines.stand_in import StandInVllm
from testbed.outside.vllm import MODEL, VllmServer

__all__ = ["MODEL", "Server"]

Server = sized(VllmServer, StandInVllm)
