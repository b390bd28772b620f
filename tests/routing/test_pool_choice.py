"""A frontend remembers which pool a model goes to, but never past a change of the fleet."""

from capq.admission import routing
from capq.admission.bodies import BodyBudget, RequestBody
from capq.admission.request import ClientRequest
from capq.apis.endpoints import endpoint_of
from capq.apis.http import Request
from capq.apis.parsing import BodySummary
from capq.config.frontend import FrontendConfig
from capq.protocol.enums import ReplicaState
from capq.protocol.messages import PoolRoute, ReplicaInfo, Routes, TenantInfo
from capq.session.routes import MAX_CHOSEN, RouteTable

CHAT = b"/v1/chat/completions"


def table(*names):
    routes = RouteTable()
    routes.set_routes(Routes(tuple(PoolRoute(name, "/", (name,), protocol="http") for name in names)))
    for name in names:
        routes.set_replica(ReplicaInfo(name, ReplicaState.UP, models={"m": "{}"}))
    return routes


def pool_for(routes, model="m", own_pools=()):
    body = RequestBody(BodyBudget(FrontendConfig().limits), None, print)
    request = ClientRequest(Request(b"POST", CHAT, [], {}, None), endpoint_of(CHAT, {}), body, "")
    request.tenant, request.summary = TenantInfo(pools=own_pools), BodySummary(model=model)
    return routing.route(routes, FrontendConfig(), request)[0].pool.name


def test_the_choice_follows_the_replicas_and_the_tenant():
    routes = table("a", "b")
    assert [pool_for(routes), pool_for(routes, own_pools=("b",)), pool_for(routes)] == ["a", "b", "a"]

    routes.set_replica(ReplicaInfo("a", ReplicaState.DOWN, models={"m": "{}"}))

    assert pool_for(routes) == "b"


def test_invented_models_take_bounded_memory():
    routes = table("a")

    assert {pool_for(routes, f"model-{number}") for number in range(3 * MAX_CHOSEN)} == {"a"}
    assert len(routes.chosen) <= MAX_CHOSEN
