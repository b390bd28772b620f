"""Scripted replicas that capq takes for known engines."""

from testbed.replica import MODEL

OWNERS = {"vllm": "vllm", "sglang": "sglang", "ollama": "library", "llama.cpp": "llamacpp"}


async def posing_as(lab, engine, model=MODEL):
    return await lab.replica(models=[{"id": model, "object": "model", "owned_by": OWNERS[engine]}])
