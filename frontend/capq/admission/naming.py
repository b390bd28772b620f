"""Finds a model that a request names elsewhere than in its body's `model`, and renames it there."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Final
from urllib.parse import quote, unquote_plus

from capq.admission.request import ClientRequest, NamePlace
from capq.apis.body import model_name
from capq.apis.editing import Edit
from capq.apis.http import Headers, Request
from capq.engines.engine import Engine
from capq.protocol.messages import PoolRoute
from capq.session.routes import RouteTable

_IN_QUERY: Final = b"model="


def find_in_query(request: ClientRequest) -> None:
    """Finds the model of a request without a body, such as one for a WebSocket."""
    for pair in request.head.target.partition(b"?")[2].split(b"&"):
        if pair.startswith(_IN_QUERY):
            request.summary.model = model_name(unquote_plus(pair[len(_IN_QUERY) :].decode("latin-1")))
            request.name_place = NamePlace()


def find_in_own_places(routes: RouteTable, request: ClientRequest) -> None:
    """Looks where the engines behind a request's path would. An adapter counts only if a pool has it."""
    summary, route = request.summary, request.endpoint.route
    for engine in routes.engines_with_choice():
        may_name_adapter = engine.adapter_field or route in engine.adapter_headers
        if not (may_name_adapter or (engine.model_fields and not summary.model)):
            continue
        if not (route and summary.is_json):
            return
        for place, name in _adapters(engine, request):
            if any(routes.lists(pool, name) for pool in _pools_with(routes, request, engine)):
                request.name_place, summary.model = place._replace(base=summary.model), name
                return
        if engine.model_fields and not summary.model and _pools_with(routes, request, engine):
            texts = dict(summary.other_names)
            for key in (key for field in engine.model_fields for key in texts if key.lower() == field):
                summary.model, request.name_place = texts[key], NamePlace(field=key)
                return


def renamed(
    place: NamePlace, model: str, head: Request, headers: Headers, edit: Edit | None
) -> tuple[Request, Headers]:
    """Gives a head and headers with another model in that place, or adds that to the body's edit."""
    if place.header:
        return head, [(name, model.encode() if name == place.header else value) for name, value in headers]
    if place.field:
        assert edit
        edit.added[place.field] = model
        return head, headers
    path, _, query = head.target.partition(b"?")
    named = _IN_QUERY + quote(model, safe="").encode()
    pairs = [named if pair.startswith(_IN_QUERY) else pair for pair in query.split(b"&")]
    return head.with_target(path + b"?" + b"&".join(pairs)), headers


def _pools_with(routes: RouteTable, request: ClientRequest, engine: Engine) -> list[PoolRoute]:
    return [pool for pool in routes.under(request.endpoint.path) if engine in routes.facts(pool).engines]


def _adapters(engine: Engine, request: ClientRequest) -> Iterator[tuple[NamePlace, str]]:
    header, field = engine.adapter_headers.get(request.endpoint.route, b""), engine.adapter_field
    if value := request.head.fields.get(header):
        yield NamePlace(header=header), model_name(value.decode(errors="replace"))
    if name := dict(request.summary.other_names).get(field):
        yield NamePlace(field=field), name
