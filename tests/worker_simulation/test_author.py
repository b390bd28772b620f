"""The toy model server must be right, and must set the traps that real ones do, or its users prove little."""

import json
from random import Random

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
    Author,
    Malformed,
    Wish,
    read_answer,
    request_for,
    templates,
    tokenizer,
)
from testbed.author.requests import GREEDY, SAMPLED, SEEDED

COMMON_ROUTES = (CHAT, COMPLETIONS, MESSAGES, RESPONSES)
SERVED = [(engine, route) for engine in (VLLM, SGLANG, LLAMA_CPP, OLLAMA) for route in COMMON_ROUTES]
SERVED += [(OLLAMA, OLLAMA_CHAT), (OLLAMA, OLLAMA_GENERATE)]


def ask(author, route, request):
    reply = author.reply("POST", route, json.dumps(request))
    return read_answer(route, b"".join(reply.frames()), is_stream=reply.is_stream)


def share_that_continues(*, template=templates.EXACT, cuts_tokens=False, habits=None, **wish):
    """Cuts answers everywhere, continues them naively, and gives the part of them that come out the same."""
    author, results = Author(template=template, **habits or {}), []
    for number in range(30):
        request = request_for(CHAT, Wish(f"Question {number}", **wish))
        steps = author.reply("POST", CHAT, json.dumps(request)).steps
        text = steps[-1].text
        ends = range(1, len(text)) if cuts_tokens else sorted({len(run.text) for run in steps[:-1]} - {0})
        for end in ends:
            messages = [*request["messages"], {"role": "assistant", "content": text[:end]}]
            more = {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
            results.append(text[:end] + ask(author, CHAT, request | more).text == text)
    return sum(results) / len(results)


@pytest.mark.parametrize(("engine", "route"), SERVED)
def test_each_answer_reads_as_the_run_that_wrote_it(engine, route):
    random = Random(1)
    for number in range(40):
        author = Author(engine, name=str(number), thinks=random.random() < 0.5)
        wish = Wish(
            f"Question {number}",
            is_stream=random.random() < 0.7,
            sampling=random.choice([GREEDY, SEEDED, SAMPLED]),
            limit=random.choice([None, 5, 12]),
            stop_strings=random.choice([(), ("User:", "d oven")]),
            has_tools=random.random() < 0.5,
            has_history=random.random() < 0.3,
            wants_usage=True,
        )
        request = request_for(route, wish)
        answer = ask(author, route, request)
        runs = author.runs_like(author.start(route, request), answer.reasoning, answer.text, answer.calls)

        assert answer.is_whole
        assert answer.usage in [run.usage for run in runs]
        assert not author.runs_like(author.start(route, request), answer.reasoning, answer.text + "?", [])


def test_the_tokenizer_splits_the_models_output_as_it_was_written():
    author = Author(thinks=True)
    for number in range(300):
        request = request_for(CHAT, Wish(f"Question {number}", sampling=SAMPLED, has_tools=True))
        tokens = author.reply("POST", CHAT, json.dumps(request)).steps[-1].tokens

        assert tuple(tokenizer.encode(tokenizer.decode(tokens))) == tokens


def test_a_text_that_is_cut_between_tokens_continues_exactly():
    assert share_that_continues() == 1


@pytest.mark.parametrize(
    "trap",
    [
        {"cuts_tokens": True},
        {"stop_strings": ("User:",)},
        {"is_penalized": True},
        {"sampling": SEEDED},
        {"is_json": True},
        {"template": templates.IGNORES_CONTINUING},
        {"template": templates.CLOSES_THOUGHTS, "habits": {"thinks": True, "parses_reasoning": False}},
        {"hides_reasoning": True, "habits": {"thinks": True}},
        {"has_tools": True, "habits": {"swallows_brackets": True}},
    ],
    ids=str,
)
def test_continuing_naively_gives_another_text(trap):
    assert share_that_continues(**trap) < 1


@pytest.mark.parametrize("route", [MESSAGES, RESPONSES])
def test_a_reader_notices_any_lost_or_doubled_event_that_is_not_content(route):
    request = request_for(route, Wish(has_tools=True))
    frames = Author(thinks=True).reply("POST", route, json.dumps(request)).frames()
    for place, frame in enumerate(frames[:-1]):
        for times in () if b"content_block_delta" in frame else (0, 2):
            with pytest.raises(Malformed):
                body = b"".join(frames[:place] + [frame] * times + frames[place + 1 :])
                read_answer(route, body, is_stream=True)


@pytest.mark.parametrize(("engine", "route"), SERVED)
def test_a_stream_that_fails_or_is_aborted_does_not_read_as_finished(engine, route):
    reply = Author(engine).reply("POST", route, json.dumps(request_for(route, Wish())))
    failed = read_answer(route, b"".join(reply.failed_frames(2)), is_stream=True)
    aborted = read_answer(route, b"".join(reply.aborted_frames(2)), is_stream=True)

    assert failed.error and failed.text and not failed.is_whole
    if (engine, route) == (SGLANG, MESSAGES):  # Only its count tells, which lacks a token to end it.
        assert (aborted.finish, aborted.usage[1]) == ("stop", 2)
    else:
        assert aborted.error or aborted.finish in ("abort", "server_interrupted")
