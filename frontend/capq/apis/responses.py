"""OpenAI's Responses API."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import ClassVar, Final

import msgspec

from capq.apis.answer import ABORTED, Answer, error_status
from capq.apis.dialect import UNDECODABLE, Dialect, batch_of
from capq.apis.errors import HttpError
from capq.apis.jobs import UNFINISHED
from capq.apis.neutral import CALL, REASONING, TEXT, Piece
from capq.apis.shapes import ResponseDelta, ResponseEvent
from capq.engines.engine import RouteKind

DELTA_KINDS: Final = {
    "response.output_text.delta": TEXT,
    "response.reasoning_text.delta": REASONING,
    "response.function_call_arguments.delta": CALL,
    "response.custom_tool_call_input.delta": CALL,
}

_ENDINGS: Final = ("response.completed", "response.incomplete", "response.failed")
# These come before the prefill has ended.
_OPENINGS: Final = ("response.created", "response.queued", "response.in_progress")

_decode_deltas: Final = msgspec.json.Decoder(ResponseDelta).decode_lines
_NUMBER: Final = re.compile(rb'"sequence_number": ?(\d{1,18})')


class Responses(Dialect):
    routes: ClassVar[Mapping[str, RouteKind]] = {
        "/v1/responses": RouteKind.GENERATION,
        "/v1/responses/compact": RouteKind.INFERENCE,
        "/v1/responses/input_tokens": RouteKind.FREE,
        **{f"/v1/responses/{{id}}{action}": RouteKind.FREE for action in ("", "/cancel", "/input_items")},
    }
    event_type = ResponseEvent
    stores_answers = True
    framing = (b'.added"', b'.done"', b'.completed"', b'.incomplete"', b'.failed"')

    def read_batch(self, lines: bytes) -> tuple[Piece, int] | None:
        with suppress(*UNDECODABLE):
            events = _decode_deltas(lines)
            if len(types := {event.type for event in events}) == 1 and (kind := DELTA_KINDS.get(types.pop())):
                return batch_of(Piece(kind, ""), [event.delta for event in events])
        return None

    def has_content(self, event: ResponseEvent, answer: Answer) -> bool:
        kind, response = event.type, event.response or event
        answer.id = answer.id or response.id
        answer.goes_on = event.status in UNFINISHED
        answer.promises_end |= kind.startswith("response.")
        usage = response.usage if response.status == "completed" else None  # So vLLM calls an abort too.
        if usage and (usage.lacks_end_token(answer) if answer.content_events else usage.shows_abort):
            answer.error_status = ABORTED
        if kind == "error":
            answer.fail({"code": event.code, "message": event.message})
        elif not kind and event.status == "failed":  # A whole answer that gives no cause.
            answer.error_status, answer.tells_error = error_status(None), True
        elif kind in _ENDINGS:
            answer.has_ended = answer.is_over = True
            if response.usage:
                self.count(response.usage, answer)
            if kind == "response.failed":
                answer.fail(response.error)
            elif response.status == "cancelled":
                answer.error_status = ABORTED
        elif kind.endswith((".added", ".done")):
            answer.is_framing = True
        else:
            return kind not in _OPENINGS and event.delta != ""
        return False

    def error_event(self, error: HttpError, last_event: bytes = b"") -> bytes:
        """Gives this API's flat error event. OpenAI's SDK raises only on the nested `error`."""
        return error_event(error, f"capq: {error}", next_number(last_event))


def error_event(error: HttpError, message: str, number: int | None) -> bytes:
    fields = {"code": error.code or None, "message": message, "param": None}
    event = {"type": "error", "error": {"type": error.kind, **fields}, **fields}
    numbered = event if number is None else event | {"sequence_number": number}
    return b"event: error\ndata: %b\n\n" % msgspec.json.encode(numbered)


def next_number(events: bytes) -> int | None:
    """Gives the `sequence_number` of the event after these, if their engine numbers them."""
    numbers = _NUMBER.findall(events)
    return int(numbers[-1]) + 1 if numbers else None


RESPONSES: Final = Responses()
