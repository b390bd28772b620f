"""Hugging Face's Text Embeddings Inference."""

from __future__ import annotations

import json

from capq.engines.engine import Engine, EngineFacts, Fetch, routes_of


async def _read_facts(fetch: Fetch) -> EngineFacts:
    info = json.loads(await fetch("/info"))
    if "model_type" not in info:  # TGI has the same route, without this key.
        raise LookupError
    return EngineFacts(capacity=int(info["max_concurrent_requests"]))


ENGINE = Engine(
    name="tei",
    read_facts=_read_facts,
    counts_inputs=True,
    routes=routes_of(
        inference="/ /embed_all /embed_sparse /predict /similarity /invocations /vertex",
        free="/decode",
        read_only="/info /ping /docs",
    ),
)
