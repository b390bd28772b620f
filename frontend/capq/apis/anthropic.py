"""Anthropic's Messages API."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import ClassVar, Final

from msgspec import UNSET

from capq.apis.answer import ABORTED, Answer
from capq.apis.dialect import UNDECODABLE, Dialect, typed_error
from capq.apis.errors import HttpError
from capq.apis.neutral import CALL, REASONING, TEXT, Piece
from capq.apis.shapes import Counts, MessageEvent, message_deltas_decoder
from capq.engines.engine import RouteKind

DELTA_FIELDS: Final = {TEXT: "text", REASONING: "thinking", CALL: "partial_json"}

_FRAMING: Final = ("content_block_start", "content_block_stop", "message_delta")
_WITHOUT_CONTENT: Final = (*_FRAMING, "message_start", "message_stop", "ping")

_BATCH_DECODERS: Final = {kind: message_deltas_decoder(field) for kind, field in DELTA_FIELDS.items()}


class Anthropic(Dialect):
    routes: ClassVar[Mapping[str, RouteKind]] = {
        "/v1/messages": RouteKind.GENERATION,
        "/v1/messages/count_tokens": RouteKind.FREE,
    }
    event_type = MessageEvent
    framing = (b'_start"', b'_stop"', b'_reason"')

    def read_batch(self, lines: bytes) -> tuple[Piece, int] | None:
        for kind, decoder in _BATCH_DECODERS.items():
            with suppress(*UNDECODABLE):
                texts = [event.delta.text for event in decoder.decode_lines(lines)]
                return Piece(kind, "".join(texts)), len(texts)
        return None

    def has_content(self, event: MessageEvent, answer: Answer) -> bool:
        if event.type == "message_start":
            answer.promises_end = True
            if event.message and event.message.usage:
                self.count(event.message.usage, answer)
        elif event.type == "message_stop":
            answer.has_ended = answer.is_over = True
        elif event.type in _FRAMING:
            answer.is_framing = True
        if _was_aborted(event, answer):
            answer.error_status = ABORTED
        return event.type not in _WITHOUT_CONTENT

    def count(self, counts: Counts, answer: Answer) -> None:
        """Adds the cached part of the prompt, which this API's `input_tokens` leave out."""
        cached = counts.cache_read_input_tokens or answer.usage.cached_tokens
        uncached = (counts.input_tokens or 0) + (counts.cache_creation_input_tokens or 0)
        answer.count(
            uncached + cached if counts.input_tokens is not None else 0, cached, counts.output_tokens
        )

    def error_in_words(self, error: HttpError, message: str) -> dict[str, object]:
        return typed_error(error, message)


def _was_aborted(event: MessageEvent, answer: Answer) -> bool:
    """Says whether a message ends with no reason, or lacks a token. An abort shows in no other way."""
    if event.type == "message":
        return bool(event.usage and event.usage.input_tokens) and not event.stop_reason
    if event.type != "message_delta":
        return False
    is_empty = not answer.content_events and event.usage is not None and event.usage.shows_abort
    reason = event.delta.stop_reason if event.delta else UNSET
    is_cut = reason == "end_turn" and event.usage is not None and event.usage.lacks_end_token(answer)
    return is_empty or is_cut or reason is None


ANTHROPIC: Final = Anthropic()
