"""The broker's secrets, and that no secret or prompt is shown anywhere. Each secret has MARKER in it."""

import pytest

from capq.broker.access import Access, access_of, may_scrape
from capq.config.broker import BrokerConfig
from testbed.prompts import chat
from testbed.replica import replying
from testbed.tenants import bearer, key, reload, signed, start, with_keys
from tests.security.rpcs import INSPECTING, everywhere, refusals

pytestmark = pytest.mark.anyio

TOKEN, READ_TOKEN = "MARKER-token", "MARKER-read-token"
TENANTS = with_keys(
    team={"cache_salt": "MARKER-salt"}, spent={"requests_per_minute": 1}, narrow={"pools": ["elsewhere"]}
)


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    replica = await shared_lab.replica(api_key="MARKER-replica-key")
    entry = {"url": replica, "api_key": replica.api_key, "headers": {"x-secret": "MARKER-header"}}
    pools = {"main": {"replicas": [entry]}, "elsewhere": {"route_prefix": "/elsewhere"}}
    settings = {"broker.token": TOKEN, "broker.read_token": READ_TOKEN}
    return await start(shared_lab, frontends=1, pools=pools, tenants=TENANTS, settings=settings)


@pytest.mark.parametrize(
    ("secret", "refused"),
    [
        (None, everywhere("UNAUTHENTICATED")),
        ("MARKER-wrong", everywhere("UNAUTHENTICATED")),
        (key("team"), everywhere("UNAUTHENTICATED")),
        (READ_TOKEN, everywhere("PERMISSION_DENIED", but=INSPECTING)),
        (TOKEN, {}),
    ],
    ids=["missing", "wrong", "a tenant's key", "read-only", "right"],
)
async def test_each_rpc_is_refused_as_documented(stack, secret, refused):
    assert await refusals(stack.broker.address, secret) == refused


async def test_a_frontend_with_the_read_only_secret_gets_no_routes(stack):
    frontend = await stack.lab.frontend(stack.broker.address, settings={"broker.token": READ_TOKEN})

    await frontend.process.until_logged("may only inspect")

    for path in ("/-/healthz", "/-/ready"):
        assert await stack.lab.client(frontend.url).status_of(path) == 503
    assert "MARKER" not in frontend.process.log + frontend.process.output
    frontend.process.kill()


def test_with_a_secret_and_certificates_the_lesser_access_holds():
    tls = {"ca": __file__, "cert": __file__}
    settings = BrokerConfig(token=TOKEN, read_token=READ_TOKEN, tls=tls, read_only_names=["reader"])

    assert access_of(settings, f"Bearer {TOKEN}", ["operator"]) is Access.OPERATOR
    assert access_of(settings, f"Bearer {TOKEN}", ["reader"]) is Access.READER
    assert access_of(settings, f"Bearer {READ_TOKEN}", ["operator"]) is Access.READER
    assert access_of(settings, "", ["operator"]) is Access.NONE


@pytest.mark.parametrize(
    ("settings", "admitted"),
    [
        ({"token": TOKEN, "read_token": READ_TOKEN}, [TOKEN, READ_TOKEN]),
        ({"tls": {"ca": __file__, "cert": __file__}, "read_token": READ_TOKEN}, [READ_TOKEN]),
        ({"tls": {"ca": __file__, "cert": __file__}}, []),
        ({"token": TOKEN, "admin_host": "127.0.0.1"}, ["", TOKEN, READ_TOKEN]),
    ],
    ids=["secrets", "certificates and a secret", "only certificates", "loopback"],
)
def test_metrics_beyond_loopback_need_a_secret(settings, admitted):
    broker = BrokerConfig(**{"admin_host": "0.0.0.0"} | settings)

    assert [each for each in ("", TOKEN, READ_TOKEN) if may_scrape(broker, f"Bearer {each}")] == admitted


async def test_markers_appear_in_no_log_metric_status_or_error(stack, protocol):
    lab, client, prompt = stack.lab, stack.client(protocol), chat("MARKER-prompt", user="MARKER-user")
    answers = [
        await client.post(body, headers=headers, **options)
        for body, headers, options in [
            (prompt, signed("team"), {}),
            (prompt, bearer("MARKER-wrong"), {}),
            (prompt, signed("narrow"), {}),
            (prompt, signed("spent"), {}),
            (prompt, signed("spent"), {}),
            (prompt, signed("team", x_capq_deadline_ms=0), {}),
            (prompt, signed("team", x_capq_priority="MARKER"), {}),
            (prompt, signed("team"), {"path": "/server_info?key=MARKER"}),
            (prompt, signed("team"), {"path": "/elsewhere/v1/chat/completions"}),
            (b'{"messages": "MARKER-prompt', signed("team"), {}),
            (b"", signed("team"), {"path": "/v1/models", "method": "GET"}),
        ]
    ]
    answers.append(await stack.client().post(prompt, headers=signed("team") | {"bad name": "MARKER"}))
    for script in (lambda call: call.die(), replying(500)):
        stack.replica.script = script
        answers.append(await client.post(prompt, headers=signed("team")))
    explained = await stack.broker.call("Explain", request_id=answers[0].headers["x-request-id"])
    scraper = lab.client((await stack.broker.process.announced("Metrics")).removesuffix("/metrics"))
    pages = [
        await scraper.get("/metrics"),
        *[await scraper.get(f"/api/{call}") for call in ("GetStatus", "ListRecentRequests", "ListFrontends")],
        *[await client.get(p) for p in ("/metrics", "/health", "/-/routes")],
    ]

    assert {answer.status for answer in answers} == {200, 400, 401, 403, 429, 500, 502, 503, 504}
    shown = [str(explained), str(await stack.broker.status())]
    shown += [f"{answer.header_list} {answer.text}" for answer in answers + pages]
    shown += [each.process.log + each.process.output for each in (stack.broker, stack.frontend)]
    assert [text for text in shown if "MARKER" in text] == []


@pytest.mark.parametrize(
    "tenants",
    [
        "{a: {keys: [MARKER-twice]}, b: {keys: [MARKER-twice]}}",
        "{a: {key_hashes: [MARKER-not-a-hash]}}",
        "{a: {keys: [{MARKER: MARKER}]}}",
        '{a: {keys: ["MARKER with\\na newline"]}}',
        "{a: {key: MARKER}}",
        "{a: MARKER}",
        "{a: {cache_salt: [MARKER]}}",
        "{a: {keys: [MARKER",
    ],
)
async def test_a_bad_file_is_explained_without_its_secrets(stack, tenants):
    stack.lab.config_file.write_text(f"tenants: {tenants}\n")
    process = stack.broker.process
    earlier = len(process.log)

    await reload(process, expecting="Reload failed")

    assert "MARKER" not in process.log[earlier:]
    assert (await stack.client().post(headers=signed("team"))).status == 200
