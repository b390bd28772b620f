"""A stream that is cut gets an answer that one run of the model could have written, or else an error.

The toy model writes another text for any other prompt. A request at temperature 0 can always be replayed, so
it must get the very answer of the uncut run. A sampled one can only be continued.
"""

import pytest

from testbed.author import (
    CHAT,
    COMPLETIONS,
    LLAMA_CPP,
    MESSAGES,
    OLLAMA,
    OLLAMA_CHAT,
    OLLAMA_GENERATE,
    RESPONSES,
    SGLANG,
    VLLM,
    Wish,
)
from testbed.author.requests import BILLING, SAMPLED, SEEDED
from testbed.author.templates import CLOSES_THOUGHTS, IGNORES_CONTINUING
from testbed.cut_authors import Story, start_pairs

pytestmark = pytest.mark.anyio

CHATS = (CHAT, MESSAGES, RESPONSES)
CHANGING_TEMPLATES = {
    "closes a thought": {"template": CLOSES_THOUGHTS, "thinks": True, "parses_reasoning": False},
    "ends the turn": {"template": IGNORES_CONTINUING},
}


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    return await start_pairs(shared_lab)


async def assert_resumes(stack, story, cuts=None):
    """Cuts the stream after each of these numbers of tokens, and by default all through its text."""
    cuts = story.cuts() if cuts is None else cuts
    assert cuts
    for tokens in cuts:
        heard = await story.tell(stack, story.dying(tokens))

        (story.assert_is_uncut if story.steps[0].order.is_deterministic else story.assert_is_possible)(heard)
        assert heard.id == story.uncut.id  # It was resumed, and not simply sent again.


async def assert_fails(stack, story, tokens, obstacle):
    heard = await story.tell(stack, story.dying(tokens))

    story.assert_ends_in_error(heard)
    assert obstacle in await story.why_not_resumed(stack)


def calls_a_tool(story):
    return story.uncut.calls


def in_a_call(run):
    return run.tool


@pytest.mark.parametrize("engine", [VLLM, LLAMA_CPP])
@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, MESSAGES])
async def test_a_text_that_stop_strings_have_left_inside_a_token_goes_on_unharmed(stack, route, engine):
    await assert_resumes(stack, Story(route, Wish(stop_strings=("User:",)), engine))


async def test_a_sampled_text_that_was_left_inside_a_token_goes_on_unharmed(stack):
    """The new run must repeat the last word by chance. Where it never does, an error is right."""
    story = Story(CHAT, Wish(sampling=SAMPLED, stop_strings=("User:",)))

    answers = [await story.tell(stack, story.dying(tokens)) for tokens in story.cuts()]

    for heard in answers:
        (story.assert_ends_in_error if heard.error else story.assert_is_possible)(heard)
        assert heard.id == story.uncut.id  # It was resumed, and not simply sent again.
    assert sum(heard.is_whole for heard in answers) > len(answers) / 2


@pytest.mark.parametrize("route", [CHAT, MESSAGES])
async def test_a_stop_string_ends_the_answer_wherever_the_cut_was(stack, route):
    story = Story(route, Wish(stop_strings=("ed the",)), such_that=lambda story: story.steps[-1].stop_string)

    await assert_resumes(stack, story)


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
async def test_a_penalty_still_counts_the_text_before_the_cut(stack, route):
    await assert_resumes(stack, Story(route, Wish(is_penalized=True)))


@pytest.mark.parametrize("template", CHANGING_TEMPLATES)
@pytest.mark.parametrize("route", CHATS)
async def test_a_template_that_changes_half_an_answer_does_not_change_the_rest(stack, route, template):
    story = Story(route, **CHANGING_TEMPLATES[template])

    await assert_resumes(stack, story, story.cuts()[::2])


@pytest.mark.parametrize("template", CHANGING_TEMPLATES)
@pytest.mark.parametrize("route", CHATS)
async def test_under_such_a_template_a_sampled_stream_ends_in_an_error(stack, route, template):
    story = Story(route, Wish(sampling=SAMPLED), **CHANGING_TEMPLATES[template])

    await assert_fails(stack, story, 4, "new prompt")


@pytest.mark.parametrize("engine", [VLLM, SGLANG])
@pytest.mark.parametrize(
    "system", [("Be brief.", "Be kind."), (BILLING, "Be brief.")], ids=["two", "billing"]
)
async def test_system_blocks_are_joined_as_the_engine_joins_them(stack, engine, system):
    story = Story(MESSAGES, Wish(sampling=SAMPLED, system=system), engine)

    await assert_resumes(stack, story, story.cuts()[::3])


@pytest.mark.parametrize("route", CHATS)
async def test_a_tool_parser_cannot_swallow_a_rest_that_starts_with_a_bracket(stack, route):
    def before_brackets(story):
        return story.cuts(lambda run: run.text and story.uncut.text[len(run.text) :].startswith(("[", "{")))

    story = Story(route, Wish(has_tools=True), swallows_brackets=True, such_that=before_brackets)

    await assert_resumes(stack, story, before_brackets(story))


async def test_a_response_that_reaches_its_limit_ends_as_incomplete(stack):
    story = Story(
        RESPONSES, Wish(limit=8), SGLANG, such_that=lambda story: story.steps[-1].finish == "length"
    )

    await assert_resumes(stack, story)
    assert story.uncut.last_event == "incomplete"


async def test_reasoning_that_the_client_does_not_see_still_shapes_the_rest(stack):
    await assert_resumes(stack, Story(CHAT, Wish(hides_reasoning=True), thinks=True))


@pytest.mark.parametrize(
    ("engine", "fields"),
    [
        (VLLM, {"frequency_penalty": 2}),
        (VLLM, {"presence_penalty": 2}),
        (VLLM, {"include_reasoning": False}),
        (SGLANG, {"stop_regex": "User:+"}),
    ],
    ids=str,
)
async def test_a_sampled_stream_with_a_field_that_the_cut_would_lose_ends_in_an_error(stack, engine, fields):
    story = Story(CHAT, Wish(sampling=SAMPLED), engine, fields=fields)

    await assert_fails(stack, story, 4, *fields)


@pytest.mark.parametrize("route", [CHAT, MESSAGES, RESPONSES])
async def test_so_does_one_whose_model_asks_sglang_for_a_repetition_penalty(stack, route):
    story = Story(route, Wish(sampling=SAMPLED), SGLANG, default_penalty=1.05)

    await assert_fails(stack, story, 4, "the model's repetition penalty")


async def test_the_metric_does_not_take_a_label_from_the_client(stack):
    story = Story(CHAT, Wish(sampling=SAMPLED), fields={"invented_by_a_client": 1})
    await assert_fails(stack, story, 4, "invented_by_a_client")

    metrics = (await stack.client().get("/metrics")).text

    assert 'capq_streams_not_resumed_total{pool="vllm",reason="a field may lose' in metrics
    assert "invented_by_a_client" not in metrics


async def test_a_response_that_its_engine_would_have_stored_ends_in_an_error(stack):
    await assert_fails(stack, Story(RESPONSES, Wish(may_be_stored=True), stores=True), 4, "`store`")


@pytest.mark.parametrize(("may_be_stored", "stores"), [(True, False), (False, True)])
async def test_a_response_that_would_not_have_been_stored_is_resumed(stack, may_be_stored, stores):
    await assert_resumes(stack, Story(RESPONSES, Wish(may_be_stored=may_be_stored), stores=stores), [4])


@pytest.mark.parametrize("wish", [Wish(), Wish(sampling=SEEDED)], ids=["continued", "replayed"])
@pytest.mark.parametrize("route", [CHAT, RESPONSES])
async def test_the_request_for_the_rest_keeps_the_query_string(stack, route, wish):
    story = Story(route, wish)

    heard = await story.tell(stack, story.dying(4), query="?api-version=2&a=%20")

    story.assert_is_uncut(heard)
    streams = [call for call in stack.fleet.arrivals if call.json.get("stream")]
    assert [call.target.partition("?")[2] for call in streams] == ["api-version=2&a=%20"] * 2


@pytest.mark.parametrize(("engine", "route"), [(VLLM, MESSAGES), (VLLM, CHAT), (SGLANG, CHAT)])
async def test_a_stream_that_its_engine_aborts_is_resumed(stack, engine, route):
    story = Story(route, engine=engine)

    for tokens in (4, 5):  # The toy's SGLang says `server_interrupted` after an odd number.
        heard = await story.tell(stack, story.aborting(tokens))

        story.assert_is_uncut(heard)


@pytest.mark.parametrize(("engine", "route"), [(VLLM, MESSAGES), (VLLM, CHAT), (SGLANG, CHAT)])
async def test_an_abort_that_is_not_resumed_is_an_error_and_no_clean_end(stack, engine, route):
    story = Story(route, Wish(sampling=SAMPLED), engine, template=IGNORES_CONTINUING)

    for tokens in (4, 5):
        story.assert_ends_in_error(await story.tell(stack, story.aborting(tokens)))
    assert "new prompt" in await story.why_not_resumed(stack)


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, MESSAGES])
async def test_a_whole_answer_that_is_aborted_is_asked_for_again(stack, route):
    story = Story(route, Wish(is_stream=False))

    heard = await story.tell(stack, story.aborting(4))

    story.assert_is_uncut(heard)


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, MESSAGES])
async def test_a_whole_answer_that_every_replica_aborts_is_an_error(stack, route):
    story = Story(route, Wish(is_stream=False))
    stack.fleet.follow(story.aborting(4))

    answer = await stack.client().post(story.request, path=route)

    assert answer.status == 502 and "aborted" in answer.error


@pytest.mark.parametrize("route", CHATS)
async def test_a_stream_that_is_cut_in_or_after_its_reasoning_gets_the_same_answer(stack, route):
    story = Story(route, thinks=True)

    await assert_resumes(stack, story, story.cuts(lambda run: run.reasoning)[:9])


@pytest.mark.parametrize("route", CHATS)
async def test_a_sampled_stream_that_is_cut_in_its_reasoning_gets_a_whole_new_run(stack, route):
    story = Story(route, Wish(sampling=SAMPLED), thinks=True)

    for tokens in story.cuts(lambda run: run.reasoning and not run.text):
        heard = await story.tell(stack, story.dying(tokens))

        old = story.steps[tokens].reasoning
        new_run = story.author(name="b").reply("POST", route, stack.fleet.arrivals[-1].body)
        new = story.read(b"".join(new_run.frames()))
        assert heard.reasoning == (new.reasoning if new.reasoning.startswith(old) else old + new.reasoning)
        assert (heard.text, heard.finish, heard.is_whole) == (new.text, new.finish, True)


@pytest.mark.parametrize("route", CHATS)
async def test_a_stream_that_is_cut_before_or_in_a_tool_call_gets_that_call_once(stack, route):
    story = Story(route, Wish(has_tools=True, has_history=True), such_that=calls_a_tool)

    await assert_resumes(stack, story, story.cuts()[-9:])


@pytest.mark.parametrize("route", CHATS)
async def test_a_sampled_stream_that_is_cut_in_a_tool_call_ends_in_an_error(stack, route):
    story = Story(route, Wish(sampling=SAMPLED, has_tools=True), such_that=calls_a_tool)

    await assert_fails(stack, story, story.cuts(in_a_call)[2], "tool call")


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
async def test_json_under_a_grammar_is_replayed(stack, route):
    await assert_resumes(stack, Story(route, Wish(sampling=SEEDED, is_json=True)))


@pytest.mark.parametrize("route", [OLLAMA_CHAT, OLLAMA_GENERATE, CHAT])
async def test_a_stream_of_ollama_is_replayed(stack, route):
    story = Story(route, Wish(sampling=SEEDED), OLLAMA, thinks=True)

    await assert_resumes(stack, story, story.cuts(lambda run: run.reasoning)[::2])


@pytest.mark.parametrize("route", [OLLAMA_CHAT, CHAT])
async def test_a_sampled_stream_of_ollama_ends_in_an_error(stack, route):
    await assert_fails(stack, Story(route, Wish(sampling=SAMPLED), OLLAMA), 4, "cannot continue")
