"""What a provider gets, who may use it, and how its limits hold every frontend back."""

import time

import pytest

from testbed.prompts import MESSAGES, chat
from testbed.replica import Call, replying
from testbed.tenants import reload
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

KEY = "the-company-key"
NO_CREDIT = {"error": {"message": "Account org-7 is empty", "type": "insufficient_quota", "code": None}}
TARGETS = {"chat": {"targets": [{"pool": "gpus", "model": "tiny"}, {"pool": "cloud", "model": "hosted"}]}}


@pytest.fixture
async def provider(lab):
    return await lab.replica(api_key=KEY)


def cloud(provider, path="/v1", **more):
    return {"provider": True, "replicas": [provider.url + path], "api_key": KEY, **more}


def once(script):
    """Follows a script for one request, and then answers."""

    def run(call):
        call.replica.script = Call.answer
        script(call)

    return run


async def test_it_gets_its_own_key_and_nothing_of_the_client_or_for_an_engine(start, provider):
    stack = await start(
        provider, pools={"cloud": cloud(provider)}, tenants={"team": {"keys": ["own"], "pools": ["cloud"]}}
    )
    secrets = {"authorization": "Bearer own", "x-api-key": "own", "cookie": "a=b", "openai-project": "p"}
    secrets |= {"x-forwarded-for": "10.1.1.1", "api-key": "own", "x-vllm-priority": "1"}
    wanted = chat(model="hosted", temperature=0.5)
    for_engines = {"cache_salt": "s", "priority": 1, "kv_transfer_params": {"a": 1}, "top_k": 5}
    provider.script = lambda call: call.reply(200, {}, {"set-cookie": "c=d", "openai-organization": "org-7"})

    answer = await stack.client().post(
        wanted | for_engines, headers=secrets, path="/v1/chat/completions?key=own"
    )

    (call,) = provider.arrivals
    assert (call.target, call.json) == ("/v1/chat/completions", wanted)
    assert call.headers.pop("authorization") == f"Bearer {KEY}"
    assert set(call.headers) == {"host", "content-type", "content-length", "accept-encoding", "x-request-id"}
    assert answer.headers["x-capq-left-out"] == "top_k"
    assert not {"set-cookie", "openai-organization"} & set(answer.headers)
    assert provider.probes == []


async def test_it_takes_no_key_that_is_meant_for_ones_own_servers(start, provider):
    provider.api_key = None
    pools = {"cloud": {"provider": True, "replicas": [provider]}}
    stack = await start(provider, pools=pools, defaults={"api_key": "for-the-engines"})

    await stack.client().post(headers={"authorization": "Bearer of-the-client"})

    assert "authorization" not in provider.arrivals[0].headers


async def test_a_url_with_a_version_of_its_own_replaces_v1(start, provider):
    stack = await start(pools={"cloud": cloud(provider, "/v1beta/openai/")})

    await stack.client().post()

    assert provider.arrivals[0].target == "/v1beta/openai/chat/completions"


async def test_a_field_that_the_answer_depends_on_is_refused_and_so_are_its_other_routes(start, provider):
    client = (await start(provider, pools={"cloud": cloud(provider)})).client()

    answer = await client.post(chat(guided_regex="[0-9]+"))

    assert answer.status == 400 and "`guided_regex`" in answer.error
    assert (await client.post(chat(top_k=5), path=MESSAGES)).status == 200
    assert (await client.get("/v1/organization/users")).status == 403
    assert (await client.get("/v1/files")).json["data"] == []  # These are capq's own, not the account's.
    assert [call.json["top_k"] for call in provider.arrivals] == [5]


async def test_no_prompt_leaves_unless_the_tenant_names_it_and_its_usage_is_counted(start, provider, lab):
    own = await lab.replica()
    tenants = {"inside": {"keys": ["i"]}, "outside": {"keys": ["o"], "pools": ["gpus", "cloud"]}}
    pools = {"gpus": {"replicas": [own]}, "cloud": cloud(provider, models=["hosted"])}
    stack = await start(own, provider, pools=pools, models=TARGETS, tenants=tenants)
    own.script = replying(503)

    async def status(key, model):
        return (
            await stack.client().post(chat(model=model), headers={"authorization": f"Bearer {key}"})
        ).status

    assert [await status("i", "chat"), await status("i", "hosted"), await status("o", "unknown")] == [
        503,
        403,
        503,
    ]
    assert provider.arrivals == []
    assert await status("o", "chat") == 200

    async def usage():
        tenants = (await stack.broker.status()).tenants
        return [
            (each.name, line.model, line.requests, line.output_tokens)
            for each in tenants
            for line in each.usage
        ]

    await eventually(usage, equals=[("outside", "hosted", 1, 5)])


@pytest.mark.parametrize(
    ("status", "headers"),
    [
        (429, {"retry-after": "2"}),
        (200, {"x-ratelimit-remaining-requests": "0", "x-ratelimit-reset-requests": "2s"}),
        (200, {"x-ratelimit-remaining-tokens": "1", "x-ratelimit-reset-tokens": "2000ms"}),
    ],
)
async def test_its_limits_hold_back_every_frontend(start, provider, status, headers):
    stack = await start(provider, pools={"cloud": cloud(provider, retries=0)}, frontends=2)
    first, second = stack.clients()
    provider.script = once(replying(status, {}, headers))
    sent_at = time.monotonic()

    assert (await first.post()).status == status

    async def in_flight():
        return (await stack.broker.pool()).in_flight

    await eventually(in_flight, equals=0)
    assert (await second.post(chat(model="another"))).status == 200
    assert (await second.post()).status == 200
    assert time.monotonic() - sent_at >= 2


async def test_a_pause_that_a_client_cannot_wait_out_is_told_at_once(start, provider):
    client = (await start(provider, pools={"cloud": cloud(provider)})).client()
    provider.script = replying(429, {}, {"retry-after": "50"})

    answers = [await client.post(headers={"x-stainless-timeout": "20"}) for _ in range(2)]

    assert [each.status for each in answers] == [429, 429] and len(provider.arrivals) == 1
    assert answers[1].json["error"]["code"] == "provider_limited"
    assert all(40 <= int(each.headers["retry-after"]) <= 60 for each in answers)


@pytest.mark.parametrize(("status", "body"), [(429, NO_CREDIT), (402, {"error": {"message": "org-7"}})])
async def test_no_credit_is_told_apart_and_a_trial_finds_when_it_is_back(start, provider, status, body):
    stack = await start(provider, pools={"cloud": cloud(provider, health={"eject_for": 2})})
    provider.script = once(replying(status, body))

    for answer in [await stack.client().post() for _ in range(2)]:
        assert (answer.status, answer.json["error"]["code"]) == (429, "insufficient_quota")
        assert answer.headers["x-should-retry"] == "false" and "org-7" not in answer.text
    assert len(provider.arrivals) == 1
    assert any("no credit" in each.text for each in (await stack.broker.status()).findings)

    async def status_now():
        return (await stack.client().post()).status

    await eventually(status_now, equals=200)


async def test_a_refused_key_is_not_taken_for_the_clients_own(start, provider):
    stack = await start(provider, pools={"cloud": cloud(provider, api_key="an-old-key")})

    answer = await stack.client().post()

    assert answer.status == 502 and "api_key" in answer.error


@pytest.mark.parametrize("refusal", [replying(429, NO_CREDIT), replying(429, {}, {"retry-after": "60"})])
async def test_a_request_that_overflowed_to_a_provider_that_refuses_waits_at_home(
    start, provider, lab, refusal
):
    own, (home, away) = await lab.replica(), TARGETS["chat"]["targets"]
    pools = {"gpus": {"replicas": [own], "capacity": 1}, "cloud": cloud(provider)}
    stack = await start(
        own, provider, pools=pools, models={"chat": {"targets": [home | {"max_wait": 0}, away]}}
    )
    own.hold()
    provider.script = refusal
    answers = await stack.client().send_many(2, chat(model="chat"))

    async def waiting():
        return provider.arrivals and (await stack.broker.pool("gpus")).waiting

    await eventually(waiting, equals=1)
    answers.append(await stack.client().send(chat(model="chat")))
    await eventually(waiting, equals=2)
    own.release()
    assert [(await each).headers["x-capq-pool"] for each in answers] == ["gpus"] * 3
    assert len(provider.arrivals) == 1


async def test_nobody_can_list_the_chats_that_it_has_stored(start, provider):
    tenants = {"team": {"keys": ["own"], "pools": ["cloud"]}}
    client = (await start(provider, pools={"cloud": cloud(provider)}, tenants=tenants)).client()

    answer = await client.get("/v1/chat/completions?model=hosted", headers={"authorization": "Bearer own"})

    assert answer.status == 403 and provider.arrivals == []


async def test_a_field_is_an_engines_only_on_the_routes_where_the_provider_lacks_it(start, provider):
    client = (await start(provider, pools={"cloud": cloud(provider)})).client()
    provider.script = replying(200, {})
    ranking = {"model": "hosted", "query": "a", "documents": ["a", "b"], "top_k": 1}

    assert (await client.post(ranking, path="/v1/rerank")).status == 200
    assert (await client.post(chat(documents=[{"text": "a"}]))).status == 400
    assert (await client.post(chat(prompt_logprobs=0))).status == 400
    assert [call.json for call in provider.arrivals] == [ranking]


@pytest.mark.parametrize(("status", "code"), [(429, "provider_limited"), (403, "provider_forbids")])
async def test_its_words_about_the_account_do_not_reach_the_client(start, provider, status, code):
    client = (await start(provider, pools={"cloud": cloud(provider, retries=0)})).client()
    provider.script = replying(status, {"error": {"message": "Not for the organization org-7"}})

    answer = await client.post()

    assert "org-7" not in answer.text
    assert (answer.status, answer.json["error"]["code"]) == (status, code)


@pytest.mark.parametrize("is_declared", [True, False])
async def test_once_its_names_are_given_it_gets_no_other_though_it_is_the_only_pool(
    start, provider, is_declared
):
    pool = cloud(provider, models=["small"] * is_declared)
    models = {} if is_declared else {"small": {"targets": ["cloud"]}}
    client = (await start(provider, pools={"cloud": pool}, models=models)).client()

    assert [(await client.post(chat(model=name))).status for name in ("small", "large")] == [200, 404]


async def test_what_it_stores_is_fetched_from_it(start, provider, lab):
    own = await lab.replica()
    pools = {"gpus": {"replicas": [own]}, "cloud": cloud(provider, models=["hosted"])}
    client = (await start(own, provider, pools=pools)).client()
    stored = await client.post({"model": "hosted", "input": "Hi"}, path="/v1/responses")
    provider.script = replying(200, stored.json)

    answer = await client.get(f"/v1/responses/{stored.json['id']}")

    assert (answer.status, answer.json, own.arrivals) == (200, stored.json, [])


async def test_a_refused_key_is_named_until_a_new_one_is_loaded(start, provider, lab):
    slow = {"health": {"eject_for": 600}}
    stack = await start(provider, pools={"cloud": cloud(provider, api_key="an-old-key", **slow)})

    async def answer():
        got = await stack.client().post()
        return got.status, "api_key" in got.text

    await eventually(answer, equals=(503, True))
    lab.configure(pools={"cloud": cloud(provider, **slow)})
    await reload(stack.broker.process)

    await eventually(answer, equals=(200, False))
