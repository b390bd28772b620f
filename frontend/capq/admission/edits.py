"""Decides what is changed in a request before a replica gets it.

Without tenants that is only a model's alias, and fields that would make an engine contact another host.
"""

from __future__ import annotations

from collections.abc import Collection
from hashlib import sha256
from typing import Any

from capq.apis.editing import Edit
from capq.apis.endpoints import Endpoint
from capq.apis.http import Request, without
from capq.apis.openai import OPENAI
from capq.apis.parsing import BodySummary
from capq.engines.engine import Engine
from capq.protocol.messages import PoolRoute, TenantInfo

PRIORITY_HEADER = b"x-vllm-priority"


def body_edit(
    pool: PoolRoute, engines: Collection[Engine], endpoint: Endpoint, summary: BodySummary, tenant: TenantInfo
) -> Edit:
    edit = Edit(pool.aliases.get(summary.model, ""))
    if not (summary.is_json and endpoint.takes_slot and endpoint.is_route_under(pool.route_prefix)):
        return edit
    if not pool.trust_clients:
        edit.dropped = summary.unsafe_fields
    if not tenant.name:
        return edit
    signs = {engine.priority_sign for engine in engines} or {-1, 1}
    if not pool.trust_clients and any(_is_above(summary.priority, sign, tenant) for sign in signs):
        edit.dropped += ("priority",)
    if endpoint.dialect.stores_answers:
        edit.dropped += ("request_id",)  # vLLM would store the answer under it, perhaps over another's.
    if any(engine.takes_cache_salt for engine in engines):
        salt = f"{tenant.cache_salt}:{summary.cache_salt}".encode(errors="replace")
        edit.added["cache_salt"] = sha256(salt).hexdigest()
    is_uncounted = (
        endpoint.dialect is OPENAI and endpoint.generates and summary.stream and not summary.wants_usage
    )
    if is_uncounted and not (engines and all(engine.counts_unasked for engine in engines)):
        edit.added["stream_options"] = {"include_usage": True}
    return edit


def edit_headers(pool: PoolRoute, request: Request, endpoint: Endpoint, tenant: TenantInfo) -> None:
    dropped = []
    if endpoint.takes_slot and (tenant.name or pool.stream_keep_alive_s):
        dropped.append(b"accept-encoding")  # capq could neither count a compressed answer nor add to it.
    if tenant.name and not pool.trust_clients and PRIORITY_HEADER in request.fields:
        values = (value for name, value in request.headers if name == PRIORITY_HEADER)
        if any(_is_above(value.decode("latin-1"), -1, tenant) for value in values):
            dropped.append(PRIORITY_HEADER)
    if dropped:
        request.headers = without(request.headers, dropped)


def _is_above(priority: Any, sign: int, tenant: TenantInfo) -> bool:
    """Says whether an engine's priority is past the tenant's ceiling. One step of it counts as one class."""
    try:
        return priority is not None and not sign * float(priority) <= tenant.max_priority
    except (TypeError, ValueError, OverflowError):
        return True
