"""Lists the fleet's models from the route table. That takes no slot, so it works when the fleet is full."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any
from urllib.parse import unquote

import msgspec

from capq.admission.models import may_ask_for
from capq.apis.endpoints import Endpoint
from capq.apis.errors import HttpError
from capq.apis.http import Head, Request, is_under, json_answer
from capq.engines.engine import EngineFacts, RouteKind
from capq.engines.models import ModelNames
from capq.engines.recognition import with_models
from capq.net.credentials import has_credential
from capq.protocol.messages import PoolRoute, TenantInfo
from capq.session.routes import RouteTable

MODELS_PATH, OLLAMA_LIST_PATH = "/v1/models", "/api/tags"
MAX_ASKED = 16

Card = dict[str, Any]  # A model's entry in a list.
PoolReplica = tuple[PoolRoute, str]  # A pool, and the URL of one of its replicas.
Told = Sequence[tuple[int, bytes]]  # The status and the body with which each replica that was asked answered.

_LENGTHS = ("max_model_len", "context_length", "context_window")


def lists_models(endpoint: Endpoint) -> bool:
    return not endpoint.kind and is_under(endpoint.path, MODELS_PATH)


def is_heartbeat(routes: RouteTable, request: Request, endpoint: Endpoint) -> bool:
    """Says whether a client of Ollama's API only asks if a server is there. It may send no key with that."""
    if request.method != b"HEAD" or endpoint.route != "/":
        return False
    engines = (engine for pool in routes.under(endpoint.path) for engine in routes.facts(pool).engines)
    return any(OLLAMA_LIST_PATH in engine.routes for engine in engines)


def to_ask(routes: RouteTable, request: Request, endpoint: Endpoint, tenant: TenantInfo) -> list[PoolReplica]:
    """Chooses among the replicas that would list their models only for the client's own key."""
    if tenant.name or not (lists_models(endpoint) and request.reads):  # No replica may see a tenant's key.
        return []
    chosen: dict[tuple[str, ...], PoolReplica] = {}
    for pool in routes.pools.values():
        for url in routes.up(pool, "") if routes.facts(pool).refuses_key else ():
            info = routes.replicas[url]
            if info.refuses_key and not has_credential(info.headers):
                chosen.setdefault((pool.name, *info.models), (pool, url))  # One stands for its like.
    return list(chosen.values())[:MAX_ASKED]


def answer(
    routes: RouteTable, request: Request, endpoint: Endpoint, tenant: TenantInfo, told: Told = ()
) -> tuple[Head, bytes] | None:
    """Gives a list of models, or one of them. None leaves the answer to a replica. Raises HttpError."""
    if not (request.reads and (lists_models(endpoint) or endpoint.kind is RouteKind.READ_ONLY)):
        return None
    pools = [pool for pool in routes.pools.values() if routes.may_use(tenant, pool)]
    if endpoint.kind:
        own = [pool for pool in routes.under(endpoint.path) if pool in pools]
        return _engine_listing(routes, own, endpoint, tenant)
    entries = [entry for _, body in told for entry in with_models(EngineFacts(), body).models.items()]
    cards = _model_cards(routes, [pool for pool in pools if pool.protocol == "http"], entries)
    name = unquote(endpoint.path[len(MODELS_PATH) + 1 :])
    cards = _for_tenant(routes, tenant, cards, name, _plain_card, ("id",))
    if not cards and any(status in (401, 403) for status, _ in told):
        raise HttpError(
            401, "invalid_api_key", "the replicas list their models only for a key that they know"
        )
    if not cards and not all(status == 200 for status, _ in told):
        raise HttpError(502, "replica_failed", "no replica gave its list of models")
    page: dict[str, object] = {}
    if b"anthropic-version" in request.fields:
        cards = {each: _for_anthropic(each, card) for each, card in cards.items()}
        first_id, last_id = next(iter(cards), None), next(reversed(cards), None)
        page = {"has_more": False, "first_id": first_id, "last_id": last_id}
    if not name:
        return json_answer({"object": "list", "data": list(cards.values())} | page)
    if name not in cards:
        name = ModelNames(routes.replicas.values()).find(name) or name
    if (cards or tenant.models) and name not in cards:
        raise HttpError(404, "model_not_found", f"no replica lists the model {name!r}")
    return json_answer(cards[name]) if cards else None


def _for_tenant(
    routes: RouteTable,
    tenant: TenantInfo,
    cards: dict[str, Card],
    asked: str,
    plain_card: Callable[[str], Card],
    name_keys: tuple[str, ...],
) -> dict[str, Card]:
    """Adds the names under `models`, each with its first target's card. Keeps what the tenant may ask for."""
    own = {name: card for name, card in cards.items() if not routes.entry_for(name)}
    for name in dict.fromkeys([*cards, *routes.models, asked]):
        entry = None if name.endswith("*") else routes.entry_for(name)
        pools = (
            (routes.pools.get(each.pool), each.model or name) for each in (entry.targets if entry else ())
        )
        if models := [model for pool, model in pools if pool and routes.may_use(tenant, pool)]:
            own[name] = (cards.get(models[0]) or plain_card(name)) | dict.fromkeys(name_keys, name)
    return {name: card for name, card in own.items() if may_ask_for(tenant, name)}


def _plain_card(name: str) -> Card:
    return {"id": name, "object": "model", "created": 0, "owned_by": "capq"}


def _for_anthropic(name: str, card: Card) -> Card:
    """Adds the fields that Anthropic's clients need. There, the epoch stands for an unknown date."""
    created = card.get("created")
    created_at = datetime.fromtimestamp(created if type(created) is int and 0 < created < 1 << 32 else 0, UTC)
    return {"display_name": name, "created_at": created_at} | card | {"type": "model"}


def _engine_listing(
    routes: RouteTable, pools: list[PoolRoute], endpoint: Endpoint, tenant: TenantInfo
) -> tuple[Head, bytes] | None:
    """Joins the lists that replicas give under their engine's own path, such as Ollama's /api/tags."""
    listings = (routes.replicas[url].listings.get(endpoint.route) for pool in pools for url in pool.replicas)
    if not (texts := dict.fromkeys(filter(None, listings))):
        return None
    entries = [entry for text in texts for entry in json.loads(text) if isinstance(entry, dict)]
    by_name = {str(entry.get("name")): entry for entry in reversed(entries)}
    by_name = dict(reversed(by_name.items()))
    for pool in pools if endpoint.route == OLLAMA_LIST_PATH else ():
        for alias, model in pool.aliases.items():
            if entry := by_name.get(routes.facts(pool).models.find(model)):
                by_name[alias] = entry | {"name": alias, "model": alias}
    if endpoint.route == OLLAMA_LIST_PATH:
        by_name = _for_tenant(routes, tenant, by_name, "", lambda _: {}, ("name", "model"))
    return json_answer({"models": [entry for name, entry in by_name.items() if may_ask_for(tenant, name)]})


def _model_cards(routes: RouteTable, pools: list[PoolRoute], told: list[tuple[str, str]]) -> dict[str, Card]:
    """Joins the replicas' lists. A length is the smallest, since a request may go to any of them."""
    cards: dict[str, Card] = {}
    infos = (routes.replicas[url] for pool in pools for url in pool.replicas)
    entries = [entry for info in infos if not info.refuses_key for entry in info.models.items()]
    for name, text in dict.fromkeys(entries + told):
        card, known = msgspec.json.decode(text), cards.get(name, {})
        cards[name] = card | known
        for key in _LENGTHS:
            if type(card.get(key)) is int:
                cards[name][key] = min(card[key], known[key]) if type(known.get(key)) is int else card[key]
    for pool in pools:
        cards |= {name: _plain_card(name) for name in pool.models if name not in cards}
        for alias, model in pool.aliases.items():
            if card := cards.get(routes.facts(pool).models.find(model) or model):
                cards[alias] = card | {"id": alias}
    return cards
