"""llama.cpp's `llama-server`: a server for one model, or a router that starts one for each."""

from __future__ import annotations

import json
import secrets
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any
from urllib.parse import quote

from capq.engines.engine import (
    UNEXPECTED_ANSWER,
    ChatStyle,
    Continuing,
    Engine,
    EngineFacts,
    EngineLoad,
    Fetch,
    Post,
    Room,
    routes_of,
)
from capq.engines.prometheus import Metrics
from capq.engines.prompt_cache import ALWAYS, PromptCache, since
from capq.engines.sleeping import BadStatus, Get, Order, Sleeping, Sleepless

_OWN_GENERATION = "/completions /completion /infill"

USUAL_SLOTS = 4

_LOADED = ("loading", "loaded", "sleeping")


async def _read_facts(fetch: Fetch) -> EngineFacts:
    props = json.loads(await fetch("/props"))
    if props.get("role") == "router":
        return await _read_router(fetch, props)
    slots, context = _sizes(props)
    return EngineFacts(capacity=slots, kv_tokens=slots * context, context_length=context)


def _sizes(props: dict[str, Any]) -> tuple[int, int]:
    """Gives a server's slots and the context of each. They look the same if all slots share that context."""
    return int(props["total_slots"]), int(props.get("default_generation_settings", {}).get("n_ctx", 0))


async def _read_router(fetch: Fetch, props: dict[str, Any]) -> EngineFacts:
    """Lists the models that it can serve. Without autoload, those are only the loaded ones."""
    rooms: dict[str, Room] = {}
    models: dict[str, str] = {}
    for card in json.loads(await fetch("/v1/models"))["data"]:
        if props.get("models_autoload", True) or card["status"]["value"] in _LOADED:
            room = await _read_room(fetch, card)
            rooms |= dict.fromkeys(_names(card), room)
            models |= {name: json.dumps(card | {"id": name}) for name in _names(card)}
    return EngineFacts(
        capacity=max((room.slots for room in rooms.values()), default=USUAL_SLOTS),
        models=models,
        lists_models=True,
        runs_models_apart=True,
        rooms=rooms,
        most_loaded=max(0, int(props.get("max_instances", 0))),
    )


async def _read_room(fetch: Fetch, card: dict[str, Any]) -> Room:
    """Asks a model's server, which neither loads nor wakes it. Until there is one, its flags must do."""
    name, flags = card["id"], card["status"].get("args", [])
    given = {flag: int(value) for flag, value in pairwise(flags) if value.isdecimal()}
    slots, context = given.get("--parallel", USUAL_SLOTS), given.get("--ctx-size", 0)
    if card["status"]["value"] == "loaded":
        with suppress(*UNEXPECTED_ANSWER):
            slots, context = _sizes(json.loads(await fetch(f"/props?autoload=false&model={quote(name)}")))
    return Room(name, max(1, slots), context)


def _names(card: dict[str, Any]) -> list[str]:
    return [name for name in (card["id"], *card.get("aliases", ())) if name.isprintable()]


async def _read_load(fetch: Fetch) -> EngineLoad:
    with suppress(*UNEXPECTED_ANSWER):  # Only a router's models have a status.
        cards = json.loads(await fetch("/v1/models"))["data"]
        loaded = (name for card in cards if card["status"]["value"] in _LOADED for name in _names(card))
        return EngineLoad("/v1/models", loaded_models=frozenset(loaded))
    metrics = Metrics(await fetch("/metrics"))  # It needs --metrics.
    if not (running := metrics.counts("llamacpp:requests_processing")):
        raise LookupError
    return EngineLoad("/metrics", running, waiting=metrics.counts("llamacpp:requests_deferred"))


async def _tokenize(post: Post, request: dict[str, Any]) -> object:
    rendered = await post("/apply-template", request) if "messages" in request else request
    question = {"model": request.get("model"), "content": rendered.get("prompt"), "add_special": True}
    return (await post("/tokenize", question)).get("tokens")


def _without_cache(route: str, salt: str, slots: int) -> dict[str, object]:
    """Makes it compute all of the prompt, and keeps it from telling which slot had one like it.

    It takes no salt. Nor can a tenant have a slot of its own: newer builds fill a slot that a request names
    from the cache in host memory, which has everyone's prompts.
    """
    if route in _OWN_GENERATION.split():  # These answers name their slot, so the prompt must not choose it.
        return {"cache_prompt": False, "id_slot": secrets.randbelow(slots or 1)}
    return {"cache_prompt": False, "verbose": False}


async def _loaded(get: Get) -> dict[str, str]:
    """Gives the state of each model that a router has a process for."""
    cards = json.loads(await get("/v1/models"))["data"]
    return {card["id"]: card["status"]["value"] for card in cards if card["status"]["value"] in _LOADED}


async def _is_asleep(get: Get) -> bool:
    props = json.loads(await get("/props"))
    if props.get("role") != "router":
        raise Sleepless("start it as a router, with --models-dir or --models-preset in place of -m")
    if not props.get("models_autoload", True):
        raise Sleepless("start it without --no-models-autoload")
    return not await _loaded(get)


async def _is_busy(get: Get) -> bool:
    """Finds whether any model is loading or has a request, which an unload would end."""
    for name, state in (await _loaded(get)).items():
        if state == "loading":
            return True
        try:
            slots = await get(f"/slots?autoload=false&model={quote(name)}") if state == "loaded" else b"[]"
        except BadStatus as error:
            if error.status == 501:
                raise Sleepless("start it without --no-slots") from None
            raise
        if any(slot["is_processing"] for slot in json.loads(slots)):
            return True
    return False


async def _unload_orders(get: Get) -> Sequence[Order]:
    return [("/models/unload", {"model": name}) for name in await _loaded(get)]


ENGINE = Engine(
    name="llama.cpp",
    owner="llamacpp",
    read_facts=_read_facts,
    read_load=_read_load,
    # A read wakes it from sleep, and keeps it from noticing that a client has left. A router answers alone.
    is_disturbed_by_reads=lambda facts: not facts.runs_models_apart,
    probe_paths=("/health",),
    usual_slots=USUAL_SLOTS,
    caches_outside_kv=True,
    takes_any_name=True,
    # Of a request for /v1/messages it reads only Anthropic's fields.
    prompt_cache=PromptCache(
        since(ALWAYS, "/v1/chat/completions /chat/completions /v1/completions /v1/responses /responses")
        | since(ALWAYS, _OWN_GENERATION),
        _without_cache,
    ),
    routes={
        **routes_of(
            generation=_OWN_GENERATION,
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
    sleeping=Sleeping(_is_asleep, _unload_orders, is_busy=_is_busy),
    length_errors=("exceeds the available context size", "larger than the max context size"),
    crowding_errors=("Context size has been exceeded",),
    abandons_requests=True,
    closes_after_stream=True,
)
