"""A name's targets are tried in order, drawn by weight, and listed for the tenants that may ask for it."""

import signal

import pytest

from testbed.prompts import MESSAGES, RESPONSES, Conversation, chat
from testbed.replica import replying
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def served_by(answer):
    assert answer.status == 200, answer
    return answer.headers["x-capq-pool"], answer.headers.get("x-capq-model")


async def listed(client, **options):
    return sorted(card["id"] for card in (await client.get("/v1/models", **options)).json["data"])


@pytest.fixture
async def pair(lab):
    return await lab.replica(models=["v1"]), await lab.replica(models=["v2"])


def two_pools(pair, **first):
    return {"old": {"replicas": [pair[0]], **first}, "new": {"replicas": [pair[1]]}}


def chain(**first):
    return {"chat": {"targets": [{"pool": "old", "model": "v1", **first}, {"pool": "new", "model": "v2"}]}}


async def test_a_name_that_is_spelled_out_wins_over_wildcards_and_others_are_routed_as_before(start, pair):
    models = {
        "c*": {"targets": [{"pool": "old", "model": "v1"}]},
        "claude-*": {"targets": [{"pool": "new", "model": "v2"}]},
        "claude-old": {"targets": [{"pool": "old", "model": "v1"}]},
    }
    client = (await start(*pair, pools=two_pools(pair), models=models)).client()

    wanted = {
        "coder": ("old", "v1"),
        "claude-x": ("new", "v2"),
        "claude-old": ("old", "v1"),
        "v2": ("new", None),
    }
    assert {name: served_by(await client.post(chat(model=name))) for name in wanted} == wanted
    assert [call.json["model"] for call in pair[0].arrivals] == ["v1", "v1"]
    assert await listed(client) == ["claude-old", "v1", "v2"]
    assert (await client.get("/v1/models/claude-x")).json["id"] == "claude-x"
    assert (await client.post(chat(model="other"))).status == 404


async def test_only_the_top_level_model_is_renamed(start, pair):
    client = (await start(*pair, pools=two_pools(pair), models=chain())).client()
    body = (
        b'{"metadata": {"model": "chat"},  "model" : "chat", "messages": [{"role": "user", "content": "Hi"}]}'
    )

    await client.post(body)

    assert pair[0].arrivals[0].body == body.replace(b'"model" : "chat"', b'"model" : "v1"')


@pytest.mark.parametrize("frontends", [0, 1])
async def test_a_request_goes_on_once_it_has_waited_too_long_and_the_next_comes_home(start, pair, frontends):
    stack = await start(
        *pair, pools=two_pools(pair, capacity=1), models=chain(max_wait=0.3), frontends=frontends
    )
    client = stack.client()
    pair[0].hold()
    first = await client.send(chat(model="chat"))
    await pair[0].until_open(1)

    overflowed = await client.post(chat(model="chat"))
    pair[0].release()
    await first

    assert served_by(overflowed) == ("new", "v2") and int(overflowed.headers["x-capq-queue-ms"]) >= 290
    assert served_by(await client.post(chat(model="chat"))) == ("old", "v1")

    async def counts():
        return [(each.served, each.failed, each.overflowed) for each in (await stack.broker.status()).targets]

    await eventually(counts, equals=[(2, 0, 1), (1, 0, 0)])
    assert (await stack.broker.pool("old")).refusals == 0
    assert "old: v1" in await stack.lab.run("status", "--broker", stack.broker.address)


async def test_without_max_wait_a_request_waits_but_goes_on_from_a_full_queue(start, pair):
    stack = await start(*pair, pools=two_pools(pair, capacity=1, max_waiting=1), models=chain())
    pair[0].hold()
    open_and_waiting = await stack.client().send_many(2, chat(model="chat"))

    async def waiting():
        return (await stack.broker.pool("old")).waiting

    await eventually(waiting, equals=1)
    assert served_by(await stack.client().post(chat(model="chat"))) == ("new", "v2")
    pair[0].release()
    assert [served_by(await each) for each in open_and_waiting] == [("old", "v1")] * 2


@pytest.mark.parametrize("freed", [0, 1])
async def test_with_every_target_full_a_request_takes_whichever_frees_a_slot(start, pair, freed):
    pools = {name: pool | {"capacity": 1} for name, pool in two_pools(pair).items()}
    stack = await start(*pair, pools=pools, models=chain(max_wait=0))
    stack.fleet.hold()
    running = await stack.client().send_many(2, chat(model="chat"))
    await stack.fleet.until_open(2)
    third = await stack.client().send(chat(model="chat"))

    async def waits_at_second():
        return (await stack.broker.pool("new")).waiting

    await eventually(waits_at_second)
    pair[freed].release()
    assert served_by(await third)[0] == ("old", "new")[freed]
    stack.fleet.release()
    assert [(await each).status for each in running] == [200, 200]


async def test_one_count_of_retries_covers_all_targets(start, lab):
    replicas = await lab.replicas(4)
    pools = {f"p{n}": {"replicas": [each], "retries": 2} for n, each in enumerate(replicas)}
    stack = await start(*replicas, pools=pools, models={"tiny": {"targets": list(pools)}})
    replicas.follow(replying(503))

    assert (await stack.client().post()).status == 503
    assert [len(each.arrivals) for each in replicas] == [1, 1, 1, 0]


async def test_the_last_retry_is_kept_for_the_next_target(start, lab):
    own, spare = await lab.replicas(4), await lab.replica()
    pools = {"own": {"replicas": own, "retries": 2}, "spare": {"replicas": [spare]}}
    stack = await start(*own, spare, pools=pools, models={"tiny": {"targets": list(pools)}})
    own.follow(replying(503))

    assert served_by(await stack.client().post())[0] == "spare"


async def test_one_server_may_be_tried_for_a_second_model(start, lab):
    replica = await lab.replica(models=["v1", "v2"])
    targets = [{"pool": "all", "model": name} for name in ("v1", "v2")]
    stack = await start(
        replica, pools={"all": {"replicas": [replica]}}, models={"chat": {"targets": targets}}
    )
    replica.script = lambda call: call.answer() if call.json["model"] == "v2" else call.reply(500)

    assert served_by(await stack.client().post(chat(model="chat"))) == ("all", "v2")


async def test_a_stored_response_is_continued_where_it_is_stored(start, pair):
    pools = two_pools(pair, capacity=1, when_down="wait")
    stack = await start(*pair, pools=pools, models=chain(max_wait=0))
    pair[0].hold()
    blocker = await stack.client().send(chat(model="chat"))
    await pair[0].until_open(1)
    first = await stack.client().post({"model": "chat", "input": "Hi"}, path=RESPONSES)
    pair[0].release()
    await blocker

    again = {"model": "chat", "input": "More", "previous_response_id": first.json["id"]}
    assert served_by(await stack.client().post(again, path=RESPONSES)) == ("new", "v2")


def canary(old, new):
    targets = [{"pool": "old", "model": "v1", "weight": old}, {"pool": "new", "model": "v2", "weight": new}]
    return {"tiny": {"targets": targets}}


async def test_a_canary_is_drawn_once_for_each_conversation_though_all_share_their_start(start, pair, lab):
    stack = await start(*pair, pools=two_pools(pair), models=canary(3, 1), frontends=2)
    clients, shared = stack.clients(), {"prompt_cache_key": "one-app"}
    conversations = [Conversation("Be brief. " * 300, turn_size=30) for _ in range(160)]

    async def turn(client, path="/v1/chat/completions"):
        return [
            served_by(await client.post(each.next_turn(**shared), path=path))[0] for each in conversations
        ]

    first = await turn(clients[0])
    assert 15 <= first.count("new") <= 70  # It is 40, give or take 5.5.
    assert await turn(clients[1], MESSAGES) == first

    lab.configure(pools=two_pools(pair), models=canary(1, 1))
    stack.broker.process.signal(signal.SIGHUP)

    async def has_moved():
        after = await turn(clients[0])
        assert all(now == "new" for was, now in zip(first, after, strict=True) if was == "new")
        return after.count("new") > first.count("new")

    await eventually(has_moved)


async def test_a_named_conversation_keeps_its_draw_whatever_it_says_and_a_weight_of_0_gets_none(start, pair):
    models = canary(1, 1) | {"parked": canary(1, 0)["tiny"]}
    client = (await start(*pair, pools=two_pools(pair), models=models)).client()

    async def pools_of(session):
        return {served_by(await client.post(chat(), headers={"x-session-id": session}))[0] for _ in range(4)}

    drawn = [await pools_of(f"session-{number}") for number in range(12)]
    assert {frozenset(each) for each in drawn} == {frozenset(["old"]), frozenset(["new"])}
    pair[0].script = replying(503)
    assert (await client.post(chat(model="parked"))).status == 503


async def test_a_tenant_sees_and_gets_only_its_own_names(start, pair):
    tenants = {
        "narrow": {"keys": ["n"], "models": ["chat", "v2*"]},
        "elsewhere": {"keys": ["e"], "pools": ["new"]},
    }
    models = chain() | {"only-old": {"targets": [{"pool": "old", "model": "v1"}]}}
    client = (await start(*pair, pools=two_pools(pair), models=models, tenants=tenants)).client()

    assert await listed(client, headers=bearer("n")) == ["chat", "v2"]
    assert await listed(client, headers=bearer("e")) == ["chat", "v2"]
    assert served_by(await client.post(chat(model="chat"), headers=bearer("n"))) == ("old", "v1")
    assert served_by(await client.post(chat(model="chat"), headers=bearer("e"))) == ("new", "v2")
    refusals = [("n", "v1"), ("n", None), ("e", "only-old")]
    answers = [await client.post(chat(model=model), headers=bearer(key)) for key, model in refusals]
    codes = [each.json["error"]["code"] for each in answers]
    assert codes == ["model_not_allowed", "model_required", "pool_not_allowed"]
    assert (await client.get("/v1/models/v1", headers=bearer("n"))).status == 404


@pytest.mark.parametrize("size", [10, 20 << 20])
async def test_a_form_cannot_name_a_forbidden_model_after_an_allowed_one(start, lab, size):
    own = await lab.replica(models=["v1", "v2"])
    tenants = {"narrow": {"keys": ["n"], "models": ["v1"]}}
    client = (await start(own, pools={"gpus": {"replicas": [own]}}, tenants=tenants)).client()
    own.script, part = replying(200), b'--b\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'
    form = part % (b"model", b"v1") + part % (b"file", b"a" * size)
    headers = bearer("n") | {"content-type": "multipart/form-data; boundary=b"}

    for more, status in [(b"", 200), (part % (b"model", b"v2"), 400)]:
        answer = await client.post(
            form + more + b"--b--\r\n", path="/v1/audio/transcriptions", headers=headers
        )
        assert answer.status == status
    assert len(own.arrivals) == 1


@pytest.mark.parametrize("is_declared", [True, False])
async def test_a_pool_without_replicas_keeps_its_models_and_is_asked_to_scale_up(start, pair, is_declared):
    rare = {"replicas": [], "models": ["v2"]} if is_declared else {"replicas": [pair[1]]}
    pools = {"busy": {"replicas": [pair[0]]}, "rare": rare | {"when_down": "wait"}}
    stack = await start(*pair[: 1 if is_declared else 2], pools=pools)
    if not is_declared:
        await stack.broker.call("RemoveReplica", url=pair[1].url)

    answer = await stack.client().send(chat(model="v2"))

    async def demand():
        pool = await stack.broker.pool("rare")
        return pool.waiting, pool.wanted_replicas

    await eventually(demand, equals=(1, 1))
    assert await listed(stack.client()) == ["v1", "v2"]
    await stack.broker.call("SetReplica", url=pair[1].url, pool="rare")
    assert served_by(await answer) == ("rare", None) and not pair[0].arrivals


async def test_a_declared_model_never_goes_to_a_replica_that_lists_another(start, pair):
    stack = await start(pair[0], pools={"all": {"replicas": [pair[0]], "models": ["v1", "v2"]}})

    assert (await stack.client().post(chat(model="v2"))).status == 503
    assert not pair[0].arrivals


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
async def test_an_engine_that_has_only_chat_serves_while_one_with_the_api_is_down(start, lab, path):
    tgi = await lab.replica()
    tgi.routes["/info"] = replying(200, {"max_concurrent_requests": 8})
    stack = await start(tgi, pools={"gpus": {"replicas": [tgi, lab.port().address]}})
    body = chat(max_tokens=5) if path == MESSAGES else {"model": "tiny", "input": "Hi"}

    answer = await stack.client().post(body, path=path)

    assert (answer.status, [call.target for call in tgi.arrivals]) == (200, ["/v1/chat/completions"])


async def test_explain_tells_of_the_target_that_a_request_has_left(start, pair, lab):
    stack = await start(*pair, pools=two_pools(pair, capacity=1), models=chain(max_wait=0.05))
    pair[0].hold()
    await stack.client().send(chat(model="chat"))
    await eventually(lambda: pair[0].arrivals)
    for _ in range(2):  # The second is no retry of the first, though it has the same id.
        await stack.client().post(chat(model="chat"), headers={"x-request-id": "it"})

    told = " ".join((await lab.run("explain", "it", "--broker", stack.broker.address)).split())

    assert "Attempt 1 pool old moved: its wait in pool 'old'" in told and "Attempt 2" not in told
    assert "it asked for 'chat', and came here from pool 'old', whose max_wait is 0.05 s" in told
    assert "did not queue here" not in told
    pair[0].release()


async def test_start_up_suggests_a_name_under_models(start, pair):
    stack = await start(*pair, pools=two_pools(pair), models={"c*": ["old"], **chain()})

    await eventually(lambda: '"model": "chat"' in stack.broker.process.output)
