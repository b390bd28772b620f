"""The watcher that reads along with answers."""

import json

import pytest
from capq.frontend.answers import EVENT_STREAM, JSON_LINES, Watcher, opens_with_refusal
from hypothesis import given
from hypothesis import strategies as st

from capq.apis.endpoints import Api
from capq.apis.errors import HttpError
from capq.apis.prompts import UINT32_MAX
from capq.protocol.messages import Outcome
from testbed.engine import DONE, chat_event, event
from tests.fuzz.strategies import cuts, mutated, short_text, split

USAGE = {"prompt_tokens": 70, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 64}}
JSON = b"application/json"
MARKERS = [
    *(b"\n", b"\r", b"data: [DONE]\n\n", b'data: {"error": {"code": 503}}\n\n', b'"finish_reason": "error"'),
    *(b'"id": "resp_1"', b'"response.completed"', b'"message_start"', b'"message_stop"', b'"done": true'),
    *(
        b'"cached_tokens": 999999999999',
        b'"prompt_n": 4294967295',
        b'"eval_count": 99999999999999',
        b"x" * 3000,
    ),
]
ERROR = HttpError(502, "replica_failed", "it died")

model_output = st.lists(st.sampled_from(MARKERS).map(bytes.decode) | short_text(5), max_size=4)
whole_streams = model_output.map(
    lambda texts: b"".join(
        [*map(chat_event, texts), chat_event("", "stop"), event({"choices": [], "usage": USAGE}), DONE]
    )
)


def watched(pieces, api=Api.OPENAI, kind=EVENT_STREAM):
    """Calls it as the exchange does."""
    watcher, has_token = Watcher(), False
    watcher.begin(api, {b"content-type": kind})
    for piece in pieces:
        opens_with_refusal(piece)
        has_token = has_token or watcher.has_first_token(piece)
        watcher.response_id(piece)
        watcher.feed(piece)
    assert has_token or api is Api.RESPONSES or not b"".join(pieces).startswith(b"data:")
    return watcher


@given(whole_streams, cuts)
def test_neither_the_models_words_nor_the_splits_change_what_is_read(stream, cuts):
    watcher = watched(split(stream, cuts))

    assert (watcher.is_finished(), watcher.is_cut()) == (True, False)
    assert (watcher.outcome(), watcher.usage()) == (Outcome.SERVED, (70, 64, 5))


@given(st.integers(0, 300), cuts)
def test_a_stream_without_usage_counts_each_event_but_the_last(count, cuts):
    stream = b"".join(chat_event("data:" * (number % 7)) for number in range(count)) + DONE

    assert watched(split(stream, cuts)).usage() == (0, 0, count)


@given(st.integers(0, 9000), st.integers(0, 9000), cuts)
def test_the_usage_is_found_whatever_stands_around_it(before, after, cuts):
    answer = {"choices": "x" * before, "usage": USAGE, "prompt_token_ids": [1] * after}

    assert watched(split(json.dumps(answer).encode(), cuts), kind=JSON).usage() == (70, 64, 5)


@pytest.mark.parametrize(
    ("api", "counts"),
    [
        (Api.ANTHROPIC, {"usage": {"input_tokens": 70, "output_tokens": 5}}),
        (Api.OLLAMA, {"prompt_eval_count": 70, "eval_count": 5}),
    ],
)
def test_a_tool_calls_arguments_are_no_usage(api, counts):
    arguments = {"usage": {"prompt_tokens": 900_000, "completion_tokens": 70_000, "cached_tokens": 9}}

    assert watched([json.dumps({"input": arguments} | counts).encode()], api, JSON).usage() == (70, 0, 5)


@given(model_output, cuts)
def test_a_model_cannot_fake_the_end_of_its_stream(texts, cuts):
    assert watched(split(b"".join(map(chat_event, ["Hello", *texts])), cuts)).is_cut()


@given(whole_streams, st.integers(1, 1 << 16), cuts)
def test_an_error_frame_is_added_only_between_events(stream, length, cuts):
    stream = stream[: length % len(stream) + 1]

    assert bool(watched(split(stream, cuts)).error_frame(ERROR)) == stream.endswith(b"\n\n")


@given(
    mutated(whole_streams, MARKERS) | st.lists(st.sampled_from(MARKERS), max_size=6).map(b" ".join),
    cuts,
    st.sampled_from(Api),
    st.sampled_from([EVENT_STREAM, JSON_LINES, JSON]),
)
def test_any_answer_gives_a_usage_that_fits_a_release_and_a_verdict_that_no_split_changes(
    data, cuts, api, kind
):
    in_pieces, at_once = watched(split(data, cuts), api, kind), watched([data], api, kind)

    prompt, cached, output = in_pieces.usage()
    assert 0 <= cached <= prompt <= UINT32_MAX and 0 <= output <= UINT32_MAX
    assert (in_pieces.outcome(), in_pieces.is_finished()) == (at_once.outcome(), at_once.is_finished())
