"""OpenAI's Responses API."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from msgspec.json import Decoder

from capq.apis.dialect import (
    ABORTED,
    NOT_PLAIN_TEXT,
    Answer,
    Dialect,
    Event,
    TextEvent,
    Transcript,
    error_status,
)
from capq.apis.jobs import UNFINISHED
from capq.engines.engine import RouteKind

_ENDINGS = ("response.completed", "response.incomplete", "response.failed")
# These come before the prefill has ended.
_OPENINGS = ("response.created", "response.queued", "response.in_progress")


class _Response(Event, gc=False):
    id: str = ""
    status: str | None = None


class _ResponseEvent(_Response, gc=False):
    """An event of a stream. A whole answer is a response itself."""

    type: str = ""
    response: _Response | None = None
    code: str | int | None = None
    message: Any = None
    delta: Any = None
    output_index: Any = None
    sequence_number: Any = None


class _TextEvent(TextEvent, gc=False, kw_only=True):
    type: Literal["response.output_text.delta"]
    delta: str
    output_index: Literal[0] = 0
    sequence_number: int | None = None


_decode_text_events = Decoder(_TextEvent).decode_lines


class Responses(Dialect):
    routes: ClassVar[Mapping[str, RouteKind]] = {
        "/v1/responses": RouteKind.GENERATION,
        "/v1/responses/compact": RouteKind.INFERENCE,
        "/v1/responses/input_tokens": RouteKind.FREE,
        **{f"/v1/responses/{{id}}{action}": RouteKind.FREE for action in ("", "/cancel", "/input_items")},
    }
    event_type = _ResponseEvent
    stores_answers = True
    text_event_start = b"event: response.output_text.delta\ndata: "

    def read_texts(self, lines: bytes, answer: Answer) -> list[str]:
        events = _decode_text_events(lines)
        if events and answer.transcript:
            answer.transcript.last_number = events[-1].sequence_number
        return [event.delta for event in events]

    def has_content(self, event: _ResponseEvent, answer: Answer) -> bool:
        kind, response = event.type, event.response or event
        answer.id = answer.id or response.id
        answer.goes_on = event.status in UNFINISHED
        answer.promises_end |= kind.startswith("response.")
        is_empty = response.status == "completed" and not answer.content_events
        if is_empty and response.usage and response.usage.shows_abort:
            answer.error_status = ABORTED
        if kind == "error":
            answer.fail({"code": event.code, "message": event.message})
        elif not kind and event.status == "failed":  # A whole answer that gives no cause.
            answer.error_status = error_status(None)
        elif kind in _ENDINGS:
            answer.has_ended = True
            if response.usage:
                self.count(response.usage, answer)
            if kind == "response.failed":
                answer.fail(response.error)
            elif response.status == "cancelled":
                answer.error_status = ABORTED
        elif kind.endswith(".done"):
            answer.is_closing = True
        else:
            return kind not in _OPENINGS and not kind.endswith(".added")
        return False

    def transcribe(self, event: _ResponseEvent, transcript: Transcript) -> None:
        if event.type == "response.output_text.delta" and type(event.delta) is str and not event.output_index:
            transcript.add(event.delta)
            transcript.last_number = event.sequence_number if type(event.sequence_number) is int else None
        else:
            transcript.spoil(NOT_PLAIN_TEXT)


RESPONSES = Responses()
