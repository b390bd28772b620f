"""The readers that follow answers, in each dialect."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from capq.apis.endpoints import endpoint_of
from capq.apis.errors import HttpError
from capq.apis.events import SseSplitter
from capq.apis.gate import Gate
from capq.apis.neutral import Inexpressible, Piece
from capq.apis.openai import OPENAI
from capq.apis.readers import MAX_DOCUMENT_BYTES, reader_for
from capq.apis.translation import TRANSLATIONS
from capq.apis.translation.translation import load_event
from capq.protocol.messages import UINT32_MAX
from testbed.canned import DONE, chat_event, event
from testbed.streams import (
    ANTHROPIC,
    APIS,
    MISLEADING_ARGUMENTS,
    MISLEADING_TEXTS,
    OLLAMA,
    OPENAI_CHAT,
    OUTPUT_TOKENS,
    PROMPT_TOKENS,
)
from tests.fuzz.strategies import cuts, mutated, short_text, split

USAGE = {"prompt_tokens": 70, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 64}}
JSON = "application/json"
MARKERS = [
    *(b"\n", b"\r", b"data: [DONE]\n\n", b'data: {"error": {"code": 503}}\n\n', b'"finish_reason": "error"'),
    *(b'"id": "resp_1"', b'"response.completed"', b'"message_start"', b'"message_stop"', b'"done": true'),
    *(b'"cached_tokens": 999999999999', b'"prompt_n": 4294967295', b'"eval_count": 99999999999999'),
    *(b"9" * 12, b"-", b"x" * 3000),
]
ERROR = HttpError(502, "replica_failed", "it died")

each_api = pytest.mark.parametrize("api", APIS, ids=repr)
texts = st.sampled_from(MISLEADING_TEXTS) | st.sampled_from(MARKERS).map(bytes.decode) | short_text(5)
# Each is some text, or the arguments of a tool call.
model_output = st.lists(texts.filter(bool) | st.sampled_from(MISLEADING_ARGUMENTS), max_size=4)


def fields_of(answer):
    return {
        name: value for name in dir(answer) if name[0] != "_" and not callable(value := getattr(answer, name))
    }


def stream_of(api, output, ending):
    content = (api.says(each) if isinstance(each, str) else api.calls_tool(each) for each in output)
    return b"".join([api.opening, *content, ending])


def reader_after(pieces, api=OPENAI_CHAT, media_type=None):
    dialect = endpoint_of(api.path.encode(), {}).dialect
    reader = reader_for(dialect, {b"content-type": (media_type or api.media_type).encode()})
    for piece in pieces:
        reader.feed(piece, False)
    return reader


def read(pieces, api=OPENAI_CHAT, media_type=None):
    reader = reader_after(pieces, api, media_type)
    reader.feed(b"", True)
    return reader.answer


@each_api
@given(model_output, cuts)
def test_neither_the_models_words_nor_the_splits_change_what_is_read(api, output, cuts):
    answer = read(split(stream_of(api, output, api.ending), cuts), api)

    assert (answer.has_ended, answer.error_status, answer.content_events) == (True, 0, len(output))
    assert answer.usage == (PROMPT_TOKENS, 0, OUTPUT_TOKENS)


@each_api
@given(model_output, cuts)
def test_the_models_words_do_not_change_what_an_error_means(api, output, cuts):
    failure, overload = (
        read(split(stream_of(api, output, error), cuts), api)
        for error in (api.server_error, api.overload_error)
    )

    assert failure.error_status == 500
    assert overload.error_status in (429, 503)
    assert failure.content_events == overload.content_events == len(output)


@each_api
@given(model_output, cuts)
def test_a_model_cannot_fake_the_end_of_its_stream(api, output, cuts):
    answer = read(split(stream_of(api, ["Hello", *output], b""), cuts), api)

    assert (answer.promises_end, answer.has_ended, answer.error_status) == (True, False, 0)


@each_api
@given(model_output, cuts)
def test_the_first_content_is_seen_as_soon_as_its_event_is_whole(api, output, cuts):
    assert reader_after(split(stream_of(api, output[:1], b""), cuts), api).has_content == bool(output)


@given(model_output, cuts)
def test_a_streams_usage_includes_its_cached_tokens(output, cuts):
    ending = chat_event("", "stop") + event({"choices": [], "usage": USAGE}) + DONE

    assert read(split(stream_of(OPENAI_CHAT, output, ending), cuts)).usage == (70, 64, 5)


@given(st.integers(0, 300), cuts)
def test_a_stream_without_usage_counts_each_event_with_content(count, cuts):
    stream = b"".join(chat_event("data:" * (1 + number % 7)) for number in range(count)) + DONE

    answer = read(split(stream, cuts))

    assert (answer.usage, answer.content_events) == ((0, 0, 0), count)


@pytest.mark.parametrize("padding", [0, MAX_DOCUMENT_BYTES], ids=["decoded whole", "too large for that"])
@given(st.integers(0, 9000), st.integers(0, 9000), cuts)
def test_the_usage_is_found_whatever_stands_around_it(padding, before, after, cuts):
    answer = {"choices": [{"text": "x" * (padding + before)}], "usage": USAGE, "token_ids": [1] * after}

    assert read(split(json.dumps(answer).encode(), cuts), media_type=JSON).usage == (70, 64, 5)


@pytest.mark.parametrize("padding", [0, MAX_DOCUMENT_BYTES], ids=["decoded whole", "too large for that"])
@pytest.mark.parametrize(
    ("api", "counts"),
    [
        (ANTHROPIC, {"usage": {"input_tokens": 70, "output_tokens": 5}}),
        (OLLAMA, {"prompt_eval_count": 70, "eval_count": 5}),
    ],
)
def test_a_tool_calls_arguments_are_no_usage(api, counts, padding):
    arguments = {"usage": {"prompt_tokens": 900_000, "completion_tokens": 70_000, "cached_tokens": 9}}
    document = {"text": "x" * padding, "input": arguments} | counts

    assert read([json.dumps(document).encode()], api, JSON).usage == (70, 0, 5)


@each_api
@given(model_output, st.integers(1, 1 << 16), cuts)
def test_an_error_frame_is_added_only_between_events(api, output, length, cuts):
    stream = stream_of(api, output, api.ending)
    stream = stream[: length % len(stream) + 1]

    frame = reader_after(split(stream, cuts), api).error_frame(ERROR, OPENAI)

    assert bool(frame) == stream.endswith(b"\n" if api is OLLAMA else b"\n\n")


whole_streams = st.builds(
    lambda api, output: stream_of(api, output, api.ending), st.sampled_from(APIS), model_output
)


@each_api
@given(
    mutated(whole_streams, MARKERS) | st.lists(st.sampled_from(MARKERS), max_size=6).map(b" ".join),
    cuts,
    st.sampled_from([OPENAI_CHAT.media_type, OLLAMA.media_type, JSON]),
)
def test_any_answer_gives_a_usage_that_fits_a_release_and_a_verdict_that_no_split_changes(
    api, data, cuts, media_type
):
    in_pieces, at_once = read(split(data, cuts), api, media_type), read([data], api, media_type)

    prompt, cached, output = in_pieces.usage
    assert 0 <= cached <= prompt <= UINT32_MAX and 0 <= output <= UINT32_MAX
    assert fields_of(in_pieces) == fields_of(at_once)


@pytest.mark.parametrize("api", [api for api in APIS if api.media_type == "text/event-stream"], ids=repr)
@given(st.lists(st.sampled_from([*MISLEADING_TEXTS, "", "data: ", "é"]), max_size=4), st.data())
def test_events_that_are_read_at_once_say_what_they_say_one_by_one(api, texts, data):
    odd = data.draw(st.sampled_from([b"", b": ping\n\n", api.calls_tool({}), api.server_error, api.ending]))
    events = b"".join(map(api.says, texts)) + odd

    def read(*pieces):
        reader = reader_after([api.opening], api)
        reader.passed, text = [], ""
        for piece in pieces:
            reader.feed(piece, False)
        for each in reader.passed:
            with suppress(Inexpressible):
                said = [each] if isinstance(each, Piece) else TRANSLATIONS[api.path].read(load_event(each))
                text += "".join(event.text for event in said if isinstance(event, Piece))
        return fields_of(reader.answer), text

    assert read(events) == read(events[:1], events[1:])


@given(
    st.lists(
        st.fixed_dictionaries(
            {},
            optional={
                "role": st.sampled_from([None, "assistant"]),
                "content": st.sampled_from([None, "", "a"]),
                "reasoning": st.sampled_from([None, "", "b"]),
                "reasoning_content": st.sampled_from([None, "", "c"]),
                "tool_calls": st.sampled_from([None, [], [{"index": 0}]]),
                "audio": st.just({"data": "d"}),
            },
        ),
        max_size=3,
    )
)
def test_reasoning_and_tool_calls_count_as_content_and_empty_deltas_do_not(deltas):
    events = b"".join(event({"choices": [{"delta": delta}]}) for delta in deltas)

    answer = read([chat_event("Hello"), events])

    contents = [delta for delta in deltas if any(value for key, value in delta.items() if key != "role")]
    assert answer.content_events == 1 + len(contents)


@pytest.mark.plain
@pytest.mark.parametrize("filler", [b"a", b"a\ndata: ", b"a\r\ndata: "])
def test_each_byte_of_a_huge_event_is_searched_only_a_few_times(filler):
    searched = []

    class Counting(SseSplitter):
        def _ends(self, data, start):
            searched.append(len(data) - start)
            return super()._ends(data, start)

    gate = Gate(OPENAI, Counting(), hides_usage=False, expects_done=True)
    event = b"data: %b.\n\n" % (filler * ((2 << 20) // len(filler)))

    passed = [gate.relay(event[at : at + 4096]) for at in range(0, len(event), 4096)]

    assert b"".join(passed) == event
    assert len(event) <= sum(searched) < 2 * len(event)
