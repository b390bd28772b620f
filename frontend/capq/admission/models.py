"""The names under `models`: which of their targets a request may use, and which it tries first."""

from __future__ import annotations

import math

from xxhash import xxh3_64_intdigest

from capq.admission import paths
from capq.admission.acquires import named_conversation
from capq.admission.request import ClientRequest
from capq.apis import errors
from capq.apis.errors import HttpError, malformed
from capq.engines.models import matches
from capq.protocol.keys import key_of
from capq.protocol.messages import ModelRoute, TenantInfo
from capq.session.routes import RouteTable, Target


def may_ask_for(tenant: TenantInfo, model: str) -> bool:
    return not tenant.models or any(matches(pattern, model) for pattern in tenant.models)


def check_allowed(request: ClientRequest) -> None:
    """Raises HttpError unless its tenant may ask for its model, and for its adapter's if it names one."""
    tenant, model, place = request.tenant, request.summary.model, request.name_place
    if not model:
        raise HttpError(400, "model_required", "the request must name its `model`; GET /v1/models lists them")
    if request.summary.has_second_model:
        raise malformed("the form has more than one `model`")
    for name in (model, place.base if place and place.base else model):
        if not may_ask_for(tenant, name):
            cause = f"tenant {tenant.name!r} may not ask for the model {name!r}; GET /v1/models lists its own"
            raise HttpError(403, "model_not_allowed", cause)


def targets_of(routes: RouteTable, request: ClientRequest, entry: ModelRoute) -> tuple[Target, ...]:
    """Lists those that the tenant may use, in their order. Raises HttpError.

    It gives none if the request's path belongs to other pools.
    """
    model, tenant, endpoint = request.summary.model, request.tenant, request.endpoint
    if not any(each.pool in routes.pools for each in entry.targets):
        raise HttpError(503, "no_replica", f"no pool exists among the targets of the model {entry.name!r}")
    pools = {pool.name: pool for pool in routes.under(endpoint.path)}
    targets = [
        Target(pools[each.pool], each.model or model, listed=each, may_cross=len(entry.targets) > 1)
        for each in entry.targets
        if each.pool in pools
    ]
    own = [each for each in targets if routes.may_use(tenant, each.pool)]
    if targets and not own:
        raise errors.pool_not_allowed(tenant.name)
    able = [each for each in own if not each.pool.provider or endpoint.route in paths.PROVIDER_ROUTES]
    return tuple(able or own)


def drawn(targets: tuple[Target, ...], request: ClientRequest) -> tuple[Target, ...]:
    """Puts first, among the targets with weights, the one that the request's conversation has drawn.

    Every frontend draws alike. A change of one weight moves only the conversations that it must.
    """
    places = [place for place, each in enumerate(targets) if each.listed and each.listed.weight]
    if len(places) < 2:
        return targets
    prompt = request.summary.prompt
    key = named_conversation(request.head) or (prompt.identity if prompt else 0) or key_of(request.id)
    lot = key.to_bytes(8, "little")
    order = list(targets)
    order.insert(places[0], order.pop(min(places, key=lambda place: _arrival(targets[place], lot))))
    return tuple(order)


def _arrival(target: Target, lot: bytes) -> float:
    """Gives a target's time in a race that each wins in proportion to its weight."""
    assert target.listed
    share = (float(xxh3_64_intdigest(lot, target.listed.key) >> 12) + 0.5) / (1 << 52)
    return -math.log(share) / target.listed.weight
