"""Ollama. It tells nothing of its capacity, and queues what it cannot run."""

from __future__ import annotations

import json

from capq.engines.engine import Engine, EngineFacts, Fetch


async def _read_facts(fetch: Fetch) -> EngineFacts:
    if not isinstance(json.loads(await fetch("/api/version"))["version"], str):
        raise TypeError
    return EngineFacts()


ENGINE = Engine(
    name="ollama", owner="library", read_facts=_read_facts, capacity_setting="OLLAMA_NUM_PARALLEL"
)
