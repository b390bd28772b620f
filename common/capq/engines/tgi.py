"""Hugging Face's Text Generation Inference."""

from __future__ import annotations

import json

from capq.engines.engine import Engine, EngineFacts, EngineLoad, Fetch, model_card, routes_of
from capq.engines.prometheus import Metrics
from capq.engines.prompt_cache import PromptCache


async def _read_facts(fetch: Fetch) -> EngineFacts:
    info = json.loads(await fetch("/info"))
    context = int(info.get("max_total_tokens", 0))
    models = model_card(info.get("model_id", ""), "tgi")  # Old versions have no /v1/models.
    return EngineFacts(
        capacity=int(info["max_concurrent_requests"]),
        context_length=context,
        models=models,
        lists_models=bool(models),
    )


async def _read_load(fetch: Fetch) -> EngineLoad:
    metrics = Metrics(await fetch("/metrics"))
    if not (running := metrics.counts("tgi_batch_current_size")):
        raise LookupError
    return EngineLoad("/metrics", running, waiting=metrics.counts("tgi_queue_size"))


ENGINE = Engine(
    name="tgi",
    read_facts=_read_facts,
    read_load=_read_load,
    takes_any_name=True,
    prompt_cache=PromptCache(),
    routes=routes_of(
        generation="/ /generate /generate_stream /invocations",
        inference="/vertex",
        free="/chat_tokenize",
        read_only="/info /ping /docs",
    ),
    api_routes="/v1/chat/completions /v1/completions /tokenize",
    length_errors=("`inputs` tokens + `max_new_tokens` must be", "`inputs` must have less than"),
)
