"""Finds out which engine a server is, and reads its facts. An old version may lack any of them."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import replace

from capq.engines import ENGINES, engine_named
from capq.engines.engine import UNEXPECTED_ANSWER, Engine, EngineFacts, EngineLoad, Fetch
from capq.protocol.messages import UINT32_MAX

MAX_MODELS = 10_000
MAX_ALIASES = 16  # For each model.
MAX_CAPACITY = 10_000_000
MAX_RANKS = 1024


def with_models(known: EngineFacts, body: bytes) -> EngineFacts:
    """Adds what an answer of /v1/models tells: the models, their context length, and perhaps the engine."""
    try:
        cards = (json.loads(body, parse_constant=lambda _: None)["data"] or [])[:MAX_MODELS]
        named = [card for card in cards if isinstance(card, dict) and isinstance(card.get("id"), str)]
    except UNEXPECTED_ANSWER:
        return replace(known, models={}, lists_models=False)
    aliases = [card | {"id": alias} for card in named for alias in _texts(card.get("aliases"))]
    models = {card["id"]: json.dumps(card) for card in named + aliases if card["id"].isprintable()}
    owners = [card.get("owned_by") for card in named]
    lengths = [length for card in named if type(length := card.get("max_model_len")) is int]
    return replace(
        known,
        engine=known.engine
        or next((each.name for each in ENGINES if each.owner and each.owner in owners), ""),
        models=models,
        lists_models=bool(models) or not cards,
        context_length=_bounded(min(lengths, default=known.context_length)),
    )


async def read_engine(fetch: Fetch, known: EngineFacts, *, search: bool) -> EngineFacts:
    """Asks the known engine's questions. With `search`, asks the others' too if those tell nothing."""
    for engine in sorted(ENGINES, key=lambda each: each.name != known.engine):
        if engine.name == known.engine or search:
            with suppress(*UNEXPECTED_ANSWER):
                facts = await engine.read_facts(fetch)
                if 0 <= facts.capacity <= MAX_CAPACITY and _has_sound_ranks(facts):
                    # Only a whole list replaces a whole list.
                    tells_models = facts.lists_models or (facts.models and not known.lists_models)
                    listing = facts if tells_models else known
                    # Only `read_cache` renews these, and not every engine answers that.
                    cache = known if engine.name == known.engine else facts
                    return replace(
                        facts,
                        engine=engine.name,
                        kv_tokens=_bounded(facts.kv_tokens),
                        context_length=_bounded(facts.context_length) or known.context_length,
                        models={name: known.models.get(name, card) for name, card in listing.models.items()},
                        lists_models=listing.lists_models,
                        refuses_key=known.refuses_key,
                        unsalted_routes=cache.unsalted_routes,
                        caches_nothing=cache.caches_nothing,
                    )
    return known


async def read_cache(fetch: Fetch, known: EngineFacts) -> EngineFacts:
    """Adds what the known engine tells of its cache of prompts."""
    cache = engine_named(known.engine).prompt_cache
    with suppress(*UNEXPECTED_ANSWER):
        if cache and cache.read:
            told = await cache.read(fetch)
            return replace(known, unsalted_routes=cache.unsalted_routes(told), caches_nothing=told.is_off)
    return known


async def read_load(fetch: Fetch, engine: Engine) -> EngineLoad | None:
    """Asks an engine what it is doing. Gives None if it does not tell, or tells what cannot be true."""
    with suppress(*UNEXPECTED_ANSWER):
        if load := engine.read_load and await engine.read_load(fetch):
            gauges = (*load.running, *load.waiting, load.deferred, load.kv_use or 0)
            counters = (load.preemptions, load.prompt_tokens, load.cached_tokens, load.offloaded_tokens)
            if all(0 <= each <= MAX_CAPACITY for each in gauges) and all(
                0 <= (each or 0) < 1 << 62 for each in counters
            ):
                return load
    return None


def _has_sound_ranks(facts: EngineFacts) -> bool:
    return 1 <= facts.ranks <= MAX_RANKS and (facts.first_rank or 0) + facts.ranks <= UINT32_MAX


def _texts(value: object) -> list[str]:
    return [each for each in value[:MAX_ALIASES] if isinstance(each, str)] if isinstance(value, list) else []


def _bounded(tokens: int) -> int:
    return max(0, min(tokens, UINT32_MAX))
