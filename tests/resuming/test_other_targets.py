"""Where a cut stream may go on: not on a fallback or with another model, and not where it is unproven."""

import pytest

from capq.config.frontend import FrontendConfig
from capq.frontend.telemetry.records import WARNING_GAP_S, Telemetry
from testbed.author import CHAT, MESSAGES, OLLAMA, SGLANG, VLLM, Wish
from testbed.author.requests import GREEDY, SAMPLED
from testbed.author.templates import IGNORES_CONTINUING
from testbed.cut_authors import MODELS, Story, pool_of, serving, start_logging
from testbed.replica import Fleet
from testbed.tenants import signed, until_usage, usage_of, with_keys
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

MODEL = MODELS[VLLM]
TEAM = signed("team")


async def begin(stack, story, replica, tokens=6):
    """Starts a stream on one replica. Returns the answer, the call, and the bytes that would finish it."""
    others = [each for each in stack.fleet if each is not replica]
    for each in others:
        await stack.broker.call("SetReplica", url=each.url, drained=True)
    replica.hold()
    answer = await stack.client().send(story.request, path=story.route)
    call = await replica.next_call()
    rest = story.begin(call, tokens)
    await eventually(lambda: story.read(answer.body).text, equals=story.steps[tokens].text)
    for each in others:
        await stack.broker.call("SetReplica", url=each.url, drained=False)
    await stack.until_serving(*others)
    return answer, call, rest


@pytest.mark.parametrize("sampling", [GREEDY, SAMPLED])
async def test_a_fallback_never_gets_a_stream_that_has_begun(lab, sampling):
    pool = await pool_of(lab, VLLM, VLLM, health={"interval": "1h"})
    stack = await start_logging(lab, pools={"main": pool})
    fallback, story = await lab.replica(), Story(CHAT, Wish(sampling=sampling))
    stack.fleet = Fleet(pool["replicas"])
    fallback.script = serving(story.author(engine=OLLAMA))
    await stack.broker.call("SetPool", name="main", settings_json=f'{{"fallback": "{fallback.url}"}}')
    answer, _, _ = await begin(stack, story, stack.fleet[0])

    for replica in reversed(stack.fleet):
        await replica.stop()

    heard = await story.outcome(answer)
    story.assert_ends_in_error(heard)
    assert "replica" in await story.why_not_resumed(stack) and not fallback.arrivals
    assert (await stack.client().post(story.request)).replica == fallback.url


async def test_a_stream_that_waits_passes_over_an_ollama_that_comes_up(lab):
    pool = await pool_of(lab, VLLM, VLLM, OLLAMA, capacity=1, health={"interval": 0.1})
    stack = await start_logging(lab, pools={"main": pool})
    first, busy, ollama = stack.fleet
    story = Story(CHAT, Wish(sampling=SAMPLED))
    answer, call, _ = await begin(stack, story, first)
    await ollama.stop()
    await stack.broker.until_state(ollama, "DOWN")
    await stack.client().until_body_has("/health", f"{ollama.url} DOWN")
    busy.hold()
    await stack.client().send(story.request)
    blocker = await busy.next_call()
    call.die()
    await stack.broker.until(in_flight=1, waiting=1)
    grants = (await stack.broker.counts())["grants"]

    ollama.script = serving(story.author(engine=OLLAMA))
    await ollama.start()
    await stack.broker.until(grants=grants + 1, in_flight=1)
    busy.script = serving(story.author(name="b"))
    busy.script(blocker)

    story.assert_is_possible(await story.outcome(answer))
    assert not ollama.arrivals


async def test_another_engine_may_replay_a_stream_but_not_continue_it(lab):
    stack = await start_logging(lab, pools={"main": await pool_of(lab, VLLM, SGLANG)})
    first, second = stack.fleet

    async def cut(story):
        second.script = serving(story.author(engine=SGLANG))
        answer, call, _ = await begin(stack, story, first)
        call.die()
        return await story.outcome(answer)

    sampled = Story(CHAT, Wish(sampling=SAMPLED))
    heard = await cut(sampled)
    sampled.assert_ends_in_error(heard)
    assert "no other replica" in await sampled.why_not_resumed(stack) and not second.arrivals

    greedy = Story(CHAT)
    greedy.assert_is_uncut(await cut(greedy))

    joined_otherwise = Story(MESSAGES, Wish(system=("Be brief.", "Be kind.")))
    heard = await cut(joined_otherwise)
    joined_otherwise.assert_ends_in_error(heard)
    assert "not repeat" in await joined_otherwise.why_not_resumed(stack)


async def test_a_second_pool_resumes_a_stream_only_if_its_alias_means_the_same_model(lab):
    pools = {
        "first": await pool_of(lab, VLLM, aliases={"best": MODEL, "fast": MODEL}),
        "other": await pool_of(lab, VLLM, model="other", aliases={"best": "other", "fast": "other"}),
        "same": await pool_of(lab, VLLM, aliases={"best": MODEL}),
    }
    stack = await start_logging(lab, pools=pools)
    _, other, same = stack.fleet
    story = Story(CHAT)

    story.request["model"] = "best"
    heard = await story.tell(stack, story.dying(6))
    story.assert_is_uncut(heard)
    assert {call.json["model"] for call in same.arrivals} == {MODEL}

    story.request["model"] = "fast"
    heard = await story.tell(stack, story.dying(6))
    story.assert_ends_in_error(heard)
    assert "no other replica with its model" in await story.why_not_resumed(stack) and not other.arrivals


async def test_a_dead_replica_is_not_said_to_have_failed_a_question(lab):
    stack = await start_logging(lab, pools={"main": await pool_of(lab, VLLM, VLLM)})
    story = Story(CHAT, Wish(sampling=SAMPLED))

    await story.tell(stack, story.dying(6), lambda call: call.die())

    assert "could not be reached, or died too" in await story.why_not_resumed(stack)


async def test_a_stream_that_is_not_resumed_is_logged_with_its_id_and_none_of_the_clients_words(lab):
    stack = await start_logging(lab, pools={"main": await pool_of(lab, VLLM, VLLM)})
    story = Story(CHAT, Wish(sampling=SAMPLED))
    story.request["own_words"] = 1

    await story.tell(stack, story.dying(6), headers={"x-request-id": "cut-1"})

    reason, _, words = (await story.why_not_resumed(stack)).partition(": ")
    process = stack.frontend.process
    await process.until_logged(f"Stream cut-1 of pool main failed, and was not resumed: {reason}\n")
    assert words == "own_words" and words not in process.log


def test_such_warnings_come_at_a_bounded_rate(caplog):
    telemetry = Telemetry(FrontendConfig(), metrics=None)

    for now in (0, 1, WARNING_GAP_S - 1, WARNING_GAP_S, WARNING_GAP_S + 1):
        telemetry.warn_not_resumed(b"id", "main", "a reason", now)

    assert len(caplog.records) == 2


async def test_a_drain_leaves_a_stream_where_it_is_if_its_move_cannot_be_proven(lab):
    stack = await start_logging(lab, pools={"main": await pool_of(lab, VLLM, VLLM)})
    old, new = stack.fleet
    story = Story(CHAT, Wish(sampling=SAMPLED), template=IGNORES_CONTINUING)
    answer, call, rest = await begin(stack, story, old)
    new.script = serving(story.author())

    await lab.run("replica", "drain", old.url, "--move", "--broker", stack.broker.address)
    await eventually(lambda: new.arrivals)
    await stack.broker.until(in_flight=1)
    call.write(rest)
    call.end()

    story.assert_is_uncut(await story.outcome(answer))
    assert {each.path for each in new.arrivals} == {"/tokenize", "/detokenize"}


async def test_a_cut_stream_that_fails_in_the_end_is_counted_once(lab):
    pools = {"main": await pool_of(lab, VLLM, VLLM)}
    stack = await start_logging(lab, pools=pools, tenants=with_keys(team={}))
    story = Story(MESSAGES, Wish(sampling=SAMPLED))
    prompt_tokens, _ = story.uncut.usage
    failures = [
        serving(story.author(template=IGNORES_CONTINUING)),
        serving(story.author(model="other", any_model=True)),
        lambda call: call.die(),
        lambda call: serving(story.author())(call) if "tokenize" in call.path else call.die(),
        lambda call: serving(story.author())(call) if "tokenize" in call.path else call.reply(503),
    ]

    for count, second in enumerate(failures, 1):
        heard = await story.tell(stack, story.dying(3), second, headers=TEAM)

        story.assert_ends_in_error(heard)
        await until_usage(stack, "team", count, count * prompt_tokens, count * 3)
    await stack.broker.until(in_flight=0)
    assert await usage_of(stack, "team") == (count, count * prompt_tokens, count * 3)
