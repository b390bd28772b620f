"""OpenAI's chat and completions APIs, and those of its other routes that engines serve."""

from __future__ import annotations

from collections.abc import Mapping
from operator import attrgetter
from typing import Any, ClassVar, Generic, TypeVar

from msgspec import Raw, Struct
from msgspec.json import Decoder
from msgspec.structs import astuple

from capq.apis.dialect import (
    ABORTED,
    NOT_PLAIN_TEXT,
    UNDECODABLE,
    Answer,
    Dialect,
    Event,
    TextEvent,
    Transcript,
)
from capq.apis.events import parse_whole
from capq.engines.engine import RouteKind

_FAILED_FINISHES = {"abort": ABORTED, "server_interrupted": ABORTED, "error": 500}


class _Choice(Struct, gc=False):
    delta: dict[str, Any] | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Chunk(Event, gc=False):
    choices: list[_Choice] | None = None


class _TextDelta(Struct, gc=False, forbid_unknown_fields=True):
    content: str
    # Some engines spell these out as null.
    role: None = None
    reasoning: None = None
    reasoning_content: None = None
    tool_calls: None = None


class _ContentDelta(Struct, gc=False, forbid_unknown_fields=True):
    role: None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Raw] | None = None


_Delta = TypeVar("_Delta", _TextDelta, _ContentDelta)


class _ContentChoice(Struct, Generic[_Delta], gc=False):
    delta: _Delta | None = None
    text: str = ""
    finish_reason: None = None


class _ContentChunk(TextEvent, Generic[_Delta], gc=False, kw_only=True):
    choices: tuple[_ContentChoice[_Delta]]


_decode_content_chunks = Decoder(_ContentChunk[_ContentDelta]).decode_lines
_decode_text_chunks = Decoder(_ContentChunk[_TextDelta]).decode_lines
_choices_of = attrgetter("choices")


class OpenAI(Dialect):
    routes: ClassVar[Mapping[str, RouteKind]] = {
        **dict.fromkeys(
            ["/v1/chat/completions", "/chat/completions", "/v1/completions"], RouteKind.GENERATION
        ),
        **dict.fromkeys(
            [
                "/v1/moderations",
                *(f"/v1/audio/{name}" for name in ("transcriptions", "translations", "speech")),
                *(f"/v1/images/{name}" for name in ("generations", "edits")),
            ],
            RouteKind.INFERENCE,
        ),
    }
    event_type = _Chunk
    text_event_start = b"data: "

    def read_texts(self, lines: bytes, answer: Answer) -> list[str]:
        choices = map(_choices_of, _decode_text_chunks(lines))
        return list(filter(None, [each.delta.content if each.delta else each.text for (each,) in choices]))

    def count_contents(self, lines: bytes, answer: Answer) -> int:
        choices = map(_choices_of, _decode_content_chunks(lines))
        return sum([any(astuple(each.delta)) if each.delta else bool(each.text) for (each,) in choices])

    def has_content(self, event: _Chunk, answer: Answer) -> bool:
        if event.choices is None:
            return True
        answer.promises_end, has_content = True, False
        for choice in event.choices:
            if reason := choice.finish_reason:
                answer.has_ended = answer.is_closing = True
                answer.error_status = _FAILED_FINISHES.get(reason, answer.error_status)
            if delta := choice.delta:
                # Besides text, a delta may carry reasoning, tool calls or audio. A role alone is no content.
                has_content |= bool(delta.get("content") or any(delta[key] for key in delta if key != "role"))
            elif choice.text:
                has_content = True
        return has_content

    def transcribe(self, event: _Chunk, transcript: Transcript) -> None:
        text = None
        if event.choices:
            delta = (choice := event.choices[0]).delta
            if not delta:
                text = choice.text
            elif len(delta) == 1 or not any(delta[key] for key in delta if key not in ("role", "content")):
                text = delta.get("content")
        if type(text) is str:
            transcript.add(text)
        else:
            transcript.spoil(NOT_PLAIN_TEXT)

    def read_foreign(self, data: bytes, answer: Answer) -> None:
        if data == b"[DONE]":
            # This is all that vLLM says of a stream that it aborts before its first token.
            if not (answer.has_ended or answer.content_events or answer.error_status):
                answer.error_status = ABORTED
            answer.has_ended = True
        else:
            super().read_foreign(data, answer)


OPENAI = OpenAI()


def is_usage_event(event: bytes) -> bool:
    """Says whether a whole server-sent event is the one that `include_usage` adds."""
    try:
        chunk = OPENAI.decode((parse_whole(event) or (b"", b""))[1])
    except UNDECODABLE:
        return False
    return isinstance(chunk, _Chunk) and bool(chunk.usage) and not (chunk.choices or chunk.error)
