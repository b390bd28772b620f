"""capq takes nothing on trust from the replica that is to give the rest of a stream."""

import json

import pytest

from testbed.author import CHAT, MESSAGES, OLLAMA, OLLAMA_CHAT, RESPONSES, VLLM, Wish
from testbed.author.requests import SAMPLED, SEEDED
from testbed.author.templates import CLOSES_THOUGHTS, IGNORES_CONTINUING
from testbed.canned import DONE
from testbed.cut_authors import Story, generating_with, pool_of, serving, start_pairs
from testbed.replica import replying
from testbed.tenants import start

pytestmark = pytest.mark.anyio

each_api = pytest.mark.parametrize("route", [CHAT, MESSAGES, RESPONSES])
each_way = pytest.mark.parametrize("sampling", [SAMPLED, SEEDED], ids=["continued", "replayed"])
EVENTS = {"content-type": "text/event-stream"}


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    return await start_pairs(shared_lab)


async def assert_fails(stack, story, second, obstacle):
    heard = await story.tell(stack, story.dying(6), second)

    story.assert_ends_in_error(heard)
    assert heard.text == story.steps[6].text and obstacle in await story.why_not_resumed(stack)


@each_api
@each_way
async def test_a_replica_that_answers_with_another_model_adds_nothing(stack, route, sampling):
    story = Story(route, Wish(sampling=sampling))

    await assert_fails(stack, story, serving(story.author(model="other", any_model=True)), "another model")


@each_api
@pytest.mark.parametrize("template", [CLOSES_THOUGHTS, IGNORES_CONTINUING])
async def test_a_replica_with_another_template_adds_nothing(stack, route, template):
    story = Story(route, Wish(sampling=SAMPLED))

    await assert_fails(stack, story, serving(story.author(template=template)), "new prompt")


@each_api
async def test_a_replica_that_runs_another_prompt_than_it_has_shown_gives_no_clean_end(stack, route):
    story = Story(route, Wish(sampling=SAMPLED))
    second = generating_with(serving(story.author(template=CLOSES_THOUGHTS)), story.author())

    heard = await story.tell(stack, story.dying(6), second)

    assert heard.error and not heard.is_whole and "another prompt" in await story.why_not_resumed(stack)


@each_api
@each_way
async def test_a_replica_that_says_200_and_gives_no_rest_ends_the_stream_in_an_error(stack, route, sampling):
    story = Story(route, Wish(sampling=sampling))

    for reply in [(b"",), (b"", EVENTS), (DONE, EVENTS), ({"ok": True},)]:
        heard = await story.tell(
            stack, story.dying(6), generating_with(replying(200, *reply), story.author())
        )

        story.assert_ends_in_error(heard)
        assert heard.text == story.steps[6].text
    assert "replica" in await story.why_not_resumed(stack)


@each_api
@each_way
async def test_a_replica_that_gives_the_rest_as_one_document_ends_the_stream_in_an_error(
    stack, route, sampling
):
    story = Story(route, Wish(sampling=sampling))

    def unstreamed(call):
        request = json.dumps(call.json | {"stream": False, "stream_options": None})
        call.reply(200, story.author().reply("POST", call.path, request).document)

    await assert_fails(stack, story, generating_with(unstreamed, story.author()), "no stream")


@pytest.mark.parametrize(("engine", "route"), [(VLLM, CHAT), (VLLM, RESPONSES), (OLLAMA, OLLAMA_CHAT)])
async def test_a_replay_that_differs_adds_nothing(stack, engine, route):
    story = Story(route, Wish(sampling=SEEDED), engine)

    await assert_fails(stack, story, serving(story.author(thinks=True, parses_reasoning=False)), "not repeat")


@each_api
async def test_a_replay_that_ends_before_the_cut_adds_nothing(stack, route):
    story = Story(route, Wish(has_tools=True), such_that=lambda story: story.uncut.calls)
    tokens = story.cuts(lambda run: run.arguments)[1]

    def with_a_lower_limit(call):
        call.body = json.dumps(call.json | {"max_tokens": 3}).encode()
        serving(story.author())(call)

    heard = await story.tell(stack, story.dying(tokens), with_a_lower_limit)

    story.assert_ends_in_error(heard)
    assert "not repeat" in await story.why_not_resumed(stack)


async def test_resumes_do_not_use_up_the_retries_of_other_requests(lab):
    pools = {"main": await pool_of(lab, VLLM, VLLM)}
    stack = await start(lab, pools=pools, settings={"defaults.health.eject_after": 1_000_000})
    story, whole = Story(CHAT), Story(CHAT, Wish(is_stream=False))
    for _ in range(150):
        story.assert_is_uncut(await story.tell(stack, story.dying(4)))

    whole.assert_is_uncut(await whole.tell(stack, lambda call: call.die()))


async def test_the_log_blames_a_replica_that_answers_a_question_with_no_json(lab):
    stack = await start_pairs(lab)
    story = Story(RESPONSES, Wish(sampling=SAMPLED))

    await story.tell(stack, story.dying(6), generating_with(replying(200), story.author()))

    assert "replica" in await story.why_not_resumed(stack)
