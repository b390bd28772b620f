"""Hugging Face's Text Generation Inference."""

from __future__ import annotations

import json

from capq.engines.engine import Engine, EngineFacts, Fetch, RouteKind


async def _read_facts(fetch: Fetch) -> EngineFacts:
    return EngineFacts(capacity=int(json.loads(await fetch("/info"))["max_concurrent_requests"]))


ENGINE = Engine(
    name="tgi",
    read_facts=_read_facts,
    routes=dict.fromkeys(["/generate", "/generate_stream"], RouteKind.GENERATION),
    capacity_setting="--max-concurrent-requests",
)
