"""Anthropic's Messages API."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from msgspec import Struct
from msgspec.json import Decoder

from capq.apis.dialect import (
    ABORTED,
    NOT_PLAIN_TEXT,
    Answer,
    Counts,
    Dialect,
    Event,
    TextEvent,
    Transcript,
    typed_error,
)
from capq.apis.errors import HttpError
from capq.engines.engine import RouteKind

_WITHOUT_CONTENT = (
    "message_start",
    "content_block_start",
    "content_block_stop",
    "message_delta",
    "message_stop",
    "ping",
)


class _MessageEvent(Event, gc=False):
    type: str = ""
    message: Event | None = None
    index: Any = None
    delta: Any = None
    stop_reason: str | None = None


class _TextDelta(Struct, gc=False):
    text: str


class _ContentEvent(TextEvent, gc=False, kw_only=True):
    type: Literal["content_block_delta"]


class _TextEvent(_ContentEvent, gc=False, kw_only=True):
    index: Literal[0]
    delta: _TextDelta


_decode_content_events = Decoder(_ContentEvent).decode_lines
_decode_text_events = Decoder(_TextEvent).decode_lines


class Anthropic(Dialect):
    routes: ClassVar[Mapping[str, RouteKind]] = {
        "/v1/messages": RouteKind.GENERATION,
        "/v1/messages/count_tokens": RouteKind.FREE,
    }
    event_type = _MessageEvent
    text_event_start = b"event: content_block_delta\ndata: "

    def read_texts(self, lines: bytes, answer: Answer) -> list[str]:
        return [event.delta.text for event in _decode_text_events(lines)]

    def count_contents(self, lines: bytes, answer: Answer) -> int:
        return len(_decode_content_events(lines))

    def has_content(self, event: _MessageEvent, answer: Answer) -> bool:
        if event.type == "message_start":
            answer.promises_end = True
            if event.message and event.message.usage:
                self.count(event.message.usage, answer)
        elif event.type == "message_stop":
            answer.has_ended = True
        elif event.type in ("content_block_stop", "message_delta"):
            answer.is_closing = True
        is_empty = event.type in ("message", "message_delta") and not (
            answer.content_events or event.stop_reason
        )
        if is_empty and event.usage and event.usage.shows_abort:
            answer.error_status = ABORTED
        if (
            event.type == "message_delta"
            and type(event.delta) is dict
            and not event.delta.get("stop_reason", 1)
        ):
            answer.error_status = ABORTED  # This is all that vLLM says of a stream that it has aborted.
        return event.type not in _WITHOUT_CONTENT

    def transcribe(self, event: _MessageEvent, transcript: Transcript) -> None:
        text = event.delta.get("text") if type(event.delta) is dict and not event.index else None
        if type(text) is str:
            transcript.add(text)
        else:
            transcript.spoil(NOT_PLAIN_TEXT)

    def count(self, counts: Counts, answer: Answer) -> None:
        """Adds the cached part of the prompt, which this API's `input_tokens` leave out."""
        cached = counts.cache_read_input_tokens or answer.usage.cached_tokens
        uncached = (counts.input_tokens or 0) + (counts.cache_creation_input_tokens or 0)
        answer.count(
            uncached + cached if counts.input_tokens is not None else 0, cached, counts.output_tokens
        )

    def error_document(self, error: HttpError) -> dict[str, object]:
        return typed_error(error)


ANTHROPIC = Anthropic()
