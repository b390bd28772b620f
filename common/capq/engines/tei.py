"""Hugging Face's Text Embeddings Inference."""

from __future__ import annotations

import json

from capq.engines.engine import Engine, EngineFacts, Fetch, model_card, routes_of

_EMBEDDING = ("/embed", "/embed_all", "/embed_sparse", "/similarity", "/embeddings", "/v1/embeddings")
_LACKING_ROUTES = {
    "embedding": ("/predict", "/rerank"),
    "reranker": _EMBEDDING,
    "classifier": (*_EMBEDDING, "/rerank"),
}


async def _read_facts(fetch: Fetch) -> EngineFacts:
    info = json.loads(await fetch("/info"))
    if "model_type" not in info:  # TGI has the same route, without this key.
        raise LookupError
    models = model_card(info.get("served_model_name") or info.get("model_id", ""), "tei")
    return EngineFacts(
        capacity=int(info["max_concurrent_requests"]),
        models=models,
        lists_models=bool(models),
        lacking_routes=_LACKING_ROUTES.get(next(iter(info["model_type"]), ""), ()),
    )


ENGINE = Engine(
    name="tei",
    read_facts=_read_facts,
    counts_inputs=True,
    routes=routes_of(
        inference="/ /embed_all /embed_sparse /predict /similarity /invocations /vertex",
        free="/decode",
        read_only="/info /ping /docs",
    ),
    api_routes="/embed /embeddings /v1/embeddings /rerank /tokenize",
    takes_any_name=True,
    hides_wrong_model=True,
)
