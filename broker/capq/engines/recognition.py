"""Finds out which engine a server is, and reads its facts. An old version may lack any of them."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import replace

from capq.engines import ENGINES
from capq.engines.engine import UNEXPECTED_ANSWER, EngineFacts, Fetch

MAX_MODELS = 10_000
MAX_CAPACITY = 10_000_000
MAX_RANKS = 1024


def parse_models(body: bytes) -> dict[str, str]:
    """Reads an answer of /v1/models into the form of `EngineFacts.models`."""
    with suppress(*UNEXPECTED_ANSWER):
        cards = json.loads(body, parse_constant=lambda _: None)["data"][:MAX_MODELS]
        named = [card for card in cards if isinstance(card, dict) and isinstance(card.get("id"), str)]
        return {card["id"]: json.dumps(card) for card in named if card["id"].isprintable()}
    return {}


def engine_of(models: dict[str, str]) -> str:
    """Names the engine that owns the models, if there is a known one."""
    owners = [json.loads(card).get("owned_by") for card in models.values()]
    return next((engine.name for engine in ENGINES if engine.owner and engine.owner in owners), "")


async def read_engine(fetch: Fetch, known: EngineFacts, *, search: bool) -> EngineFacts:
    """Asks the known engine's questions. With `search`, asks the others' too if those tell nothing."""
    for engine in sorted(ENGINES, key=lambda each: each.name != known.engine):
        if engine.name == known.engine or search:
            with suppress(*UNEXPECTED_ANSWER):
                facts = await engine.read_facts(fetch)
                if 0 <= facts.capacity <= MAX_CAPACITY and 1 <= facts.ranks <= MAX_RANKS:
                    kv_tokens = max(0, facts.kv_tokens)
                    return replace(
                        facts,
                        engine=engine.name,
                        models=known.models,
                        kv_tokens=kv_tokens,
                        refuses_key=known.refuses_key,
                    )
    return known
