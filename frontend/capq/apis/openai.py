"""OpenAI's chat and completions APIs, and those of its other routes that engines serve."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from operator import attrgetter
from typing import Any, ClassVar, Generic, TypeVar

from msgspec import Struct
from msgspec.json import Decoder

from capq.apis.answer import ABORTED, Answer
from capq.apis.dialect import UNDECODABLE, ContentEvent, Dialect, Event, batch_of
from capq.apis.neutral import CALL, REASONING, TEXT, Piece
from capq.engines.engine import RouteKind

REASONING_FIELDS = ("reasoning", "reasoning_content")

_FAILED_FINISHES = {"abort": ABORTED, "server_interrupted": ABORTED, "error": 500}


class _Choice(Struct, gc=False):
    delta: dict[str, Any] | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Chunk(Event, gc=False):
    choices: list[_Choice] | None = None


class _Delta(Struct, gc=False, forbid_unknown_fields=True):
    """The base of a delta that has one kind of content. Some engines spell the others out as null."""

    role: None = None
    content: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Any = None


class _TextDelta(_Delta, gc=False):
    content: str | None = None
    reasoning: None = None
    reasoning_content: None = None
    tool_calls: None = None


class _ReasoningDelta(_Delta, gc=False):
    content: None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: None = None


class _Function(Struct, gc=False):
    arguments: str
    name: None = None


class _Call(Struct, gc=False):
    function: _Function


class _CallDelta(_Delta, gc=False, kw_only=True):
    content: None = None
    reasoning: None = None
    reasoning_content: None = None
    tool_calls: tuple[_Call]


_SomeDelta = TypeVar("_SomeDelta", bound=_Delta)


class _ContentChoice(Struct, Generic[_SomeDelta], gc=False):
    delta: _SomeDelta | None = None
    text: str = ""
    finish_reason: None = None


class _ContentChunk(ContentEvent, Generic[_SomeDelta], gc=False, kw_only=True):
    choices: tuple[_ContentChoice[_SomeDelta]]


_decode_texts = Decoder(_ContentChunk[_TextDelta]).decode_lines
_decode_reasoning = Decoder(_ContentChunk[_ReasoningDelta]).decode_lines
_decode_arguments = Decoder(_ContentChunk[_CallDelta]).decode_lines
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
    framing = re.compile(rb'finish_reason": ?"')

    def read_batch(self, lines: bytes) -> tuple[Piece, int] | None:
        with suppress(*UNDECODABLE):
            choices = map(_choices_of, _decode_texts(lines))
            texts = [each.delta.content if each.delta else each.text for (each,) in choices]
            return batch_of(Piece(TEXT, ""), texts)
        with suppress(*UNDECODABLE):
            deltas = [each.delta for (each,) in map(_choices_of, _decode_reasoning(lines)) if each.delta]
            name = " ".join(field for field in REASONING_FIELDS if any(map(attrgetter(field), deltas)))
            texts = [each.reasoning or each.reasoning_content for each in deltas]
            return batch_of(Piece(REASONING, "", name=name), texts)
        with suppress(*UNDECODABLE):
            deltas = [each.delta for (each,) in map(_choices_of, _decode_arguments(lines)) if each.delta]
            texts = [each.tool_calls[0].function.arguments for each in deltas]
            return Piece(CALL, "".join(texts)), len(texts)
        return None

    def has_content(self, event: _Chunk, answer: Answer) -> bool:
        if event.choices is None:
            return True
        answer.promises_end, has_content = True, False
        for choice in event.choices:
            if reason := choice.finish_reason:
                answer.has_ended = answer.is_framing = True
                answer.error_status = _FAILED_FINISHES.get(reason, answer.error_status)
            if delta := choice.delta:
                # Besides text, a delta may carry reasoning, tool calls or audio. A role alone is no content.
                has_content |= bool(delta.get("content") or any(delta[key] for key in delta if key != "role"))
            elif choice.text:
                has_content = True
        return has_content

    def read_foreign(self, data: bytes, answer: Answer) -> None:
        if data == b"[DONE]":
            # This is all that vLLM says of a stream that it aborts before its first token.
            if not (answer.has_ended or answer.content_events or answer.error_status):
                answer.error_status = ABORTED
            answer.has_ended = answer.is_over = True
        else:
            super().read_foreign(data, answer)


OPENAI = OpenAI()


def is_usage_event(payload: bytes) -> bool:
    """Says whether an event's JSON is that of the one that `include_usage` adds."""
    try:
        chunk = OPENAI.decode(payload) if b"prompt_tokens" in payload else None
    except UNDECODABLE:
        return False
    return isinstance(chunk, _Chunk) and bool(chunk.usage) and not (chunk.choices or chunk.error)
