"""llama.cpp's `llama-server`."""

from __future__ import annotations

import json
from typing import Any

from capq.engines.engine import ChatStyle, Continuing, Engine, EngineFacts, EngineLoad, Fetch, Post, routes_of
from capq.engines.prometheus import Metrics


async def _read_facts(fetch: Fetch) -> EngineFacts:
    props = json.loads(await fetch("/props"))
    if props.get("role") == "router":  # It starts a server for each model, and does not tell their slots.
        return EngineFacts()
    slots = int(props["total_slots"])
    context = int(props.get("default_generation_settings", {}).get("n_ctx", 0))
    return EngineFacts(capacity=slots, kv_tokens=slots * context, context_length=context)


async def _read_load(fetch: Fetch) -> EngineLoad:
    metrics = Metrics(await fetch("/metrics"))  # It needs --metrics.
    if not (running := metrics.counts("llamacpp:requests_processing")):
        raise LookupError
    return EngineLoad("/metrics", running, waiting=metrics.counts("llamacpp:requests_deferred"))


async def _tokenize(post: Post, request: dict[str, Any]) -> object:
    rendered = await post("/apply-template", request) if "messages" in request else request
    question = {"model": request.get("model"), "content": rendered.get("prompt"), "add_special": True}
    return (await post("/tokenize", question)).get("tokens")


ENGINE = Engine(
    name="llama.cpp",
    owner="llamacpp",
    read_facts=_read_facts,
    read_load=_read_load,
    # A read wakes it from sleep, and keeps it from noticing that a client has left.
    is_disturbed_by_reads=True,
    probe_paths=("/health",),
    usual_slots=4,
    caches_outside_kv=True,
    routes={
        **routes_of(
            generation="/completions /completion /infill",
            inference="/embedding /reranking /v1/reranking",
            free="/apply-template",
            read_only="/ /index.html /bundle.js /bundle.css /props /models /v1/health /lora-adapters",
        ),
        "/responses": "/v1/responses",
        "/audio/transcriptions": "/v1/audio/transcriptions",
    },
    api_routes="/v1/chat/completions /chat/completions /v1/completions /v1/responses /v1/messages"
    " /v1/messages/count_tokens /embeddings /v1/embeddings /rerank /v1/rerank /tokenize /detokenize",
    unsafe_headers=("x-conversation-id",),  # With it, it goes on working after its client has left.
    counts_unasked=True,
    sends_done=True,
    continuing=Continuing(
        _tokenize,
        [ChatStyle(between_results="", loads_tools=False, tells_stop=False, tool_kinds=())],
        "content",
        lasting_fields=("repeat_penalty", "repeat_last_n", "cache_prompt", "n_predict"),
    ),
    length_errors=("exceeds the available context size", "larger than the max context size"),
    abandons_requests=True,
    closes_after_stream=True,
)
