"""OpenAI's chat and completions APIs, and those of its other routes that engines serve."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from operator import attrgetter
from typing import ClassVar, Final

from msgspec.json import Decoder

from capq.apis.answer import ABORTED, Answer
from capq.apis.dialect import UNDECODABLE, Dialect, batch_of
from capq.apis.neutral import CALL, REASONING, TEXT, Piece
from capq.apis.shapes import CallDelta, Chunk, ContentChunk, ReasoningDelta, TextDelta
from capq.engines.engine import RouteKind

REASONING_FIELDS: Final = ("reasoning", "reasoning_content")

_FAILED_FINISHES: Final = {"abort": ABORTED, "server_interrupted": ABORTED, "error": 500}

_decode_texts: Final = Decoder(ContentChunk[TextDelta]).decode_lines
_decode_reasoning: Final = Decoder(ContentChunk[ReasoningDelta]).decode_lines
_decode_arguments: Final = Decoder(ContentChunk[CallDelta]).decode_lines
_choices_of: Final = attrgetter("choices")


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
    event_type = Chunk
    framing = (b'_reason":"', b'_reason": "')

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

    def has_content(self, event: Chunk, answer: Answer) -> bool:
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


OPENAI: Final = OpenAI()


def is_usage_event(payload: bytes) -> bool:
    """Says whether an event's JSON is that of the one that `include_usage` adds."""
    try:
        chunk = OPENAI.decode(payload) if b"prompt_tokens" in payload else None
    except UNDECODABLE:
        return False
    return isinstance(chunk, Chunk) and bool(chunk.usage) and not (chunk.choices or chunk.error)
