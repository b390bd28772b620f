"""Who a request is from, and where it may go."""

import hashlib

import pytest

from testbed.prompts import CHAT, MESSAGES, chat
from testbed.tenants import bearer, key, reload, signed, start, status_of, with_keys
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

TENANTS = with_keys(team={}, narrow={"pools": ["other"]}) | {
    "hashed": {"key_hashes": [hashlib.sha256(key("hashed").encode()).hexdigest()]},
    "keyless": {},
}


def pools(main, other):
    return {"main": {"replicas": [main], "allow_paths": ["/extra"]}, "other": {"replicas": [other]}}


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    replicas = await shared_lab.replica(), await shared_lab.replica(models=["other"])
    frontend = {"tenant_header": "X-Team"}
    return await start(shared_lab, pools=pools(*replicas), tenants=TENANTS, frontend=frontend)


@pytest.mark.parametrize(
    "headers",
    [
        signed("team"),
        signed("hashed"),
        {"x-api-key": key("team")},
        {"authorization": f"bearer  {key('team')}"},
        {"x-api-key": key("team"), **bearer("a placeholder")},
        {"x-team": "keyless"},
    ],
    ids=["bearer", "hash", "x-api-key", "loose spelling", "one of two", "gateway"],
)
async def test_a_tenant_is_served_and_no_replica_sees_its_credentials(stack, client, headers):
    assert (await client.post(headers=headers)).status == 200

    (call,) = stack.fleet.arrivals
    assert call.headers.keys().isdisjoint(headers)


WRONG = [
    {},
    bearer("wrong"),
    bearer(key("team")[:-1]),
    bearer(TENANTS["hashed"]["key_hashes"][0]),
    {"authorization": key("team")},
    {"authorization": f"Basic {key('team')}"},
    {"authorization": "Bearer"},
    {"x-api-key": ""},
    {"x-team": "nobody"},
    {"x-team": ""},
]
KEYED_ROUTES = [
    *(("POST", path) for path in (CHAT, MESSAGES, "/v1/embeddings", "/tokenize", "/extra", "/unknown")),
    *(("GET", path) for path in ("/v1/models", "/v1/models/tiny", "/v1/responses/resp_1", "/", "/props")),
    *(("POST", path) for path in ("/health", "/metrics", "/-/routes")),
]


@pytest.mark.parametrize(("method", "path"), KEYED_ROUTES)
async def test_a_route_refuses_a_missing_or_wrong_key(stack, client, method, path):
    for headers in WRONG:
        answer = await client.post(
            chat() if method == "POST" else b"", method=method, path=path, headers=headers
        )

        assert (answer.status, answer.headers["www-authenticate"]) == (401, "Bearer"), headers
        assert answer.json["error"]["type"] == "authentication_error"
    assert stack.fleet.arrivals == []


@pytest.mark.parametrize("path", ["/health", "/metrics", "/-/healthz", "/-/live", "/-/routes"])
async def test_our_own_routes_need_no_key_and_name_no_tenant(stack, path):
    await stack.client().post(headers=signed("hashed"))

    answer = await stack.client().get(path)

    assert answer.status == 200
    assert "hashed" not in answer.text


async def test_a_grpc_call_without_a_key_is_unauthenticated(stack):
    headers = {"content-type": "application/grpc", "te": "trailers"}

    answer = await stack.client("h2").post(bytes(5), path="/some.Service/Method", headers=headers)

    assert answer.headers["grpc-status"] == "16"


async def test_a_stranger_is_refused_before_its_body(client):
    answer = await client.send(b"", headers={"content-length": 10**6, "expect": "100-continue"}, end=False)

    assert ((await answer).status, answer.interim) == (401, [])


async def test_a_key_does_not_carry_over_to_the_next_request_of_its_connection(client):
    connection = await client.connect()

    assert (await client.post(headers=signed("team"), over=connection)).status == 200
    assert (await client.post(over=connection)).status == 401


async def test_a_tenant_sees_and_uses_only_its_pools(stack, client):
    async def models(tenant):
        return {card["id"] for card in (await client.get("/v1/models", headers=signed(tenant))).json["data"]}

    assert (await client.post(chat(model="other"), headers=signed("narrow"))).status == 200
    assert (await client.post(headers=signed("narrow"))).status == 403
    assert (await client.post(path="/tokenize", headers=signed("narrow"))).status == 403
    assert (await client.get("/v1/models/tiny", headers=signed("narrow"))).status == 404
    assert (await models("narrow"), await models("team")) == ({"other"}, {"tiny", "other"})
    assert stack.fleet[0].arrivals == []


async def test_the_gateways_header_wins_over_a_key_but_not_when_it_is_doubled(stack, client):
    stack.fleet.hold()
    answer = await client.send(headers=signed("team", x_team="keyless"))
    call = await stack.fleet.next_call()

    assert (await status_of(stack, "keyless")).in_flight == 1
    assert (await stack.client().post(headers={"x-team": "team", "X-Team": "keyless"})).status == 401
    call.answer()
    assert (await answer).status == 200


ADMIN_SPELLINGS = r"""
    /server_info /get_server_info /reset_prefix_cache /sleep /v1/load_lora_adapter /slots/0?action=erase
    /api/delete /props /SERVER_INFO /server_info/ //server_info /./server_info /%73erver_info /extras
    /extra/../server_info /extra/%2e%2e/server_info /extra/.%2E/server_info /extra/%252e%252e/server_info
    /extra/..%2fserver_info /extra%2f..%2fserver_info /extra/..\server_info /extra/..%5cserver_info
    /extra/..;/server_info /extra/.. /extra/..%00/server_info /extra/..?x /extra/%2e%2e%2fserver_info
    /v1/chat/completions/../../../server_info /v1/models/../../server_info /v1/responses/../../server_info
    /v1/responses/%2e%2e /server_info?/v1/chat/completions /server_info#/v1/chat/completions
    /server_info;/v1/chat/completions /server_info%3f/v1/chat/completions /server_info/v1/chat/completions
    /server_info/tokenize /slots/0/completion /server_info%00/generate http://replica/server_info
"""


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_admin_routes_stay_shut_however_they_are_spelled(stack, client, method):
    body = chat() if method == "POST" else b""
    headers = signed("team", x_request_id="spelling")

    answers = {
        path: await client.post(body, method=method, path=path, headers=headers)
        for path in ADMIN_SPELLINGS.split()
    }

    assert {path: each for path, each in answers.items() if each.status not in (400, 403, 404)} == {}
    assert answers["/server_info"].status == 403
    assert stack.fleet.arrivals == []
    assert [
        call for replica in stack.fleet for call in replica.probes if "x-request-id" in call.headers
    ] == []


@pytest.mark.parametrize(
    "disguise",
    [
        {"content-type": "application/grpc", "te": "trailers"},
        {"connection": "upgrade", "upgrade": "websocket", "sec-websocket-key": "a" * 22 + "=="},
    ],
    ids=["gRPC", "WebSocket"],
)
async def test_admin_routes_stay_shut_to_other_protocols(stack, disguise):
    answer = await stack.client().get("/sleep", headers=signed("team") | disguise)

    assert answer.status == 403 or answer.headers["grpc-status"] == "5"
    assert stack.fleet.arrivals == []


async def test_an_allowed_prefix_is_forwarded(client):
    assert (await client.post(path="/extra/thing", headers=signed("team"))).json["target"] == "/extra/thing"


async def test_keys_rotate_on_reload(stack):
    async def accepted():
        secrets = (key("team"), "renewed")
        return [each for each in secrets if (await stack.client().post(headers=bearer(each))).status == 200]

    for keys in ([key("team"), "renewed"], ["renewed"], [key("team")]):
        tenants = TENANTS | {"team": {"keys": keys}}
        stack.lab.configure(pools=pools(*stack.fleet), tenants=tenants, frontend={"tenant_header": "X-Team"})
        await reload(stack.broker.process)

        await eventually(accepted, equals=keys)
