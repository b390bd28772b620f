"""llama.cpp's `llama-server`."""

from __future__ import annotations

import json

from capq.engines.engine import Engine, EngineFacts, Fetch, RouteKind


async def _read_facts(fetch: Fetch) -> EngineFacts:
    props = json.loads(await fetch("/props"))
    slots = int(props["total_slots"])
    context = int(props.get("default_generation_settings", {}).get("n_ctx", 0))
    return EngineFacts(capacity=slots, kv_tokens=slots * context)


ENGINE = Engine(
    name="llama.cpp",
    owner="llamacpp",
    read_facts=_read_facts,
    routes={
        **dict.fromkeys(["/completions", "/completion", "/infill"], RouteKind.GENERATION),
        **dict.fromkeys(["/embedding", "/reranking", "/v1/reranking"], RouteKind.INFERENCE),
    },
    capacity_setting="--parallel",
    caches_outside_kv=True,
    closes_after_stream=True,
)
