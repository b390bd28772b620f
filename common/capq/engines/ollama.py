"""Ollama. It loads models on demand, tells nothing of its capacity, and queues for each model."""

from __future__ import annotations

import json
from collections.abc import Sequence

from capq.engines.engine import Engine, EngineFacts, EngineLoad, Fetch, routes_of
from capq.engines.prompt_cache import PromptCache
from capq.engines.sleeping import Get, Order, Sleeping

LISTINGS = ("/api/tags", "/api/ps")


async def _read_facts(fetch: Fetch) -> EngineFacts:
    if not isinstance(json.loads(await fetch("/api/version"))["version"], str):
        raise TypeError
    pages = {path: await fetch(path) for path in LISTINGS}
    lists = {path: json.loads(page).get("models") or [] for path, page in pages.items() if page}
    listings = {path: json.dumps(list(models)) for path, models in lists.items()}
    return EngineFacts(listings=listings, runs_models_apart=True)


async def _read_load(fetch: Fetch) -> EngineLoad:
    loaded = json.loads(await fetch("/api/ps"))["models"] or []
    return EngineLoad(source="/api/ps", loaded_models=frozenset(str(model["name"]) for model in loaded))


def _canonical_model(name: str) -> str:
    """Fills in the defaults of `host/namespace/model:tag`. Case does not count."""
    name = name.lower().rpartition("://")[2].removeprefix("registry.ollama.ai/").removeprefix("library/")
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


async def _unload_orders(get: Get) -> Sequence[Order]:
    """Lists an unload for each loaded model. Ollama lets that model's requests end first."""
    loaded = (await _read_load(get)).loaded_models or ()
    return [("/api/generate", {"model": name, "keep_alive": 0}) for name in sorted(loaded)]


async def _is_asleep(get: Get) -> bool:
    return not await _unload_orders(get)


ENGINE = Engine(
    name="ollama",
    owner="library",
    read_facts=_read_facts,
    read_load=_read_load,
    probe_paths=("/api/version", "/"),
    usual_slots=1,
    prompt_cache=PromptCache(),
    routes=routes_of(
        generation="/api/chat /api/generate",
        inference="/api/embed /api/embeddings",
        free="/api/show",
        read_only="/ /api/version /api/tags /api/ps",
    ),
    api_routes="/v1/chat/completions /v1/completions /v1/responses /v1/messages /v1/embeddings",
    canonical_model=_canonical_model,
    model_fields=("model", "name"),
    sends_done=True,
    sleeping=Sleeping(_is_asleep, _unload_orders),
)
