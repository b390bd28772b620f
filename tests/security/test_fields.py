"""What only a router should send an engine never reaches one. Any other body goes through byte for byte."""

import json

import pytest

from testbed.posing import posing_as
from testbed.prompts import CHAT, COMPLETIONS, MESSAGES, RESPONSES, chat
from testbed.replica import replying
from testbed.spellings import SPELLINGS, spelled, text_of
from testbed.tenants import signed, start, with_keys

pytestmark = pytest.mark.anyio

BUFFERED_BYTES = 5 << 20
ROUTING = {"do_remote_prefill": True, "remote_host": "MARKER"}
UNSAFE = {
    "kv_transfer_params": ROUTING,
    "ec_transfer_params": ROUTING,
    "vllm_xargs": {"kv_transfer_params": "MARKER", "kept": 1},
    "sampling_params": {"extra_args": {"kv_transfer_params": ROUTING}},
    **dict.fromkeys(["bootstrap_host", "bootstrap_port", "bootstrap_room", "encoder_urls"], "MARKER"),
}
LEFT = {"vllm_xargs": {"kept": 1}, "sampling_params": {"extra_args": {}}}
LOOSE_AND_HUGE = b'{"x":[%bNaN],"kv_transfer_params":{}}' % (b"0," * (1 << 21))


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    pools = {
        "main": {"replicas": [await posing_as(shared_lab, "vllm")]},
        "sglang": {"replicas": [await posing_as(shared_lab, "sglang")], "route_prefix": "/sglang"},
        "plain": {"replicas": [await shared_lab.replica()], "route_prefix": "/plain"},
        "trusting": {
            "replicas": [await posing_as(shared_lab, "vllm")],
            "route_prefix": "/trusting",
            "trust_clients": True,
        },
    }
    settings = {"frontend.limits.buffered_body_size": BUFFERED_BYTES}
    return await shared_lab.stack(pools=pools, settings=settings)


@pytest.fixture
def sent(stack):
    """Posts a request, and gives the call that a replica got."""
    stack.fleet.follow(replying(200, {}))

    async def sent(client, *arguments, **options):
        assert (await client.post(*arguments, **options)).status == 200
        (call,) = stack.fleet.arrivals
        return call

    return sent


@pytest.mark.parametrize("spelling", SPELLINGS)
async def test_they_are_dropped_however_the_body_is_spelled(client, sent, spelling):
    body = chat()

    call = await sent(client, **spelled(spelling, body | UNSAFE))

    assert b"MARKER" not in call.body and "content-encoding" not in call.headers
    assert (body | LEFT).items() <= call.json.items()


@pytest.mark.parametrize("spelling", SPELLINGS)
async def test_a_body_without_them_goes_byte_for_byte(client, sent, spelling):
    options = spelled(spelling, chat(stream=True, priority=-5, kv_transfer_params=None, cache_salt="mine"))

    call = await sent(client, **options)

    assert call.body == options["body"]
    assert options["headers"].items() <= call.headers.items()


@pytest.mark.parametrize(
    "path", [COMPLETIONS, RESPONSES, MESSAGES, f"{CHAT}/", "/invocations", "/pooling", "/sglang/generate"]
)
async def test_they_are_dropped_on_every_route(stack, sent, path):
    assert b"MARKER" not in (await sent(stack.client(), chat() | UNSAFE, path=path)).body


@pytest.mark.parametrize(
    "headers", [{"content-type": "text/plain"}, {"content-encoding": "br"}, {"content-encoding": "none"}]
)
async def test_a_wrong_label_does_not_hide_them(client, sent, headers):
    assert b"MARKER" not in (await sent(client, chat() | UNSAFE, headers=headers)).body


async def test_they_are_dropped_at_the_end_of_a_body_that_is_past_the_buffer(client, sent):
    body = chat(x=[0] * BUFFERED_BYTES)

    assert (await sent(client, body | UNSAFE)).json == body | LEFT


@pytest.mark.parametrize(
    ("body", "headers"),
    [(text_of(chat() | UNSAFE), {"content-encoding": "gzip"}), (LOOSE_AND_HUGE, {})],
    ids=["not gzip", "loose and huge"],
)
async def test_a_body_that_cannot_be_read_reaches_only_a_plain_service(stack, sent, body, headers):
    assert (await stack.client().post(body, headers=headers)).status == 400

    assert (await sent(stack.client(), body, path=f"/plain{CHAT}", headers=headers)).body == body


async def test_a_plain_service_gets_a_body_of_numbers_that_is_past_the_buffer(stack, sent):
    body = text_of({"inputs": [0] * BUFFERED_BYTES})

    assert (await sent(stack.client(), body, path="/plain/score")).body == body


async def test_headers_that_stand_for_them_are_dropped(client, sent):
    headers = dict.fromkeys(["x-override-bootstrap-host", "x-override-priority", "x-body-compressed"], "1")

    assert (await sent(client, path=f"/sglang{CHAT}", headers=headers)).headers.keys().isdisjoint(headers)


async def test_a_trusting_pool_gets_them(client, sent):
    body = text_of(chat() | UNSAFE)

    assert (await sent(client, body, path=f"/trusting{CHAT}")).body == body


@pytest.mark.parametrize(("engine", "first"), [("vllm", -1), ("sglang", 1)])
async def test_a_tenant_gets_no_priority_above_its_ceiling(lab, engine, first):
    pools = {"main": {"replicas": [await posing_as(lab, engine)]}}
    stack = await start(lab, pools=pools, tenants=with_keys(usual={}, urgent={"max_priority": "high"}))
    cases = [
        *(("usual", each, False) for each in (first, f" {first}", 1e9 * first, 10**400 * first, "soon")),
        *(("usual", each, True) for each in (0, -5 * first)),
        ("urgent", first, True),
        ("urgent", 2 * first, False),
    ]

    for tenant, priority, is_kept in cases:
        headers = signed(tenant, X_Vllm_Priority=json.dumps(priority).strip('" '))
        await stack.client().post(chat(priority=priority), headers=headers)

        call = stack.replica.arrivals[-1]
        assert ("priority" in call.json) == is_kept, (tenant, priority)
        assert engine != "vllm" or ("x-vllm-priority" in call.headers) == is_kept, (tenant, priority)
