"""A dialect is all that one API looks like: its routes, its answers, and the shape of its errors.

A dialect judges decoded events and documents, never raw text. So nothing that a model writes can pass for an
error, an end or a count.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Final

import msgspec

from capq.apis.answer import Answer
from capq.apis.errors import HttpError
from capq.apis.http import Head, json_answer
from capq.apis.neutral import Piece
from capq.apis.shapes import Counts, Event, FlatError
from capq.engines.engine import RouteKind

UNDECODABLE: Final = (msgspec.MsgspecError, UnicodeDecodeError, RecursionError)


class Dialect:
    """The dialect of plain JSON, which also serves engines' own routes. Each API overrides what differs."""

    routes: ClassVar[Mapping[str, RouteKind]] = {
        **{
            f"{version}/{name}": RouteKind.INFERENCE
            for name in ("embeddings", "embed", "rerank", "score", "classify")
            for version in ("", "/v1", "/v2")
        },
        **{
            f"{version}/{name}": RouteKind.FREE
            for name in ("tokenize", "detokenize")
            for version in ("", "/v1")
        },
        # Several engines have these, and so do servers that imitate them.
        **dict.fromkeys(
            ["/completions", "/completion", "/infill", "/generate", "/generate_stream"], RouteKind.GENERATION
        ),
        **dict.fromkeys(
            ["/embedding", "/reranking", "/v1/reranking", "/pooling", "/v1/pooling"], RouteKind.INFERENCE
        ),
    }
    """Its paths. `{id}` stands for the id of an answer that one replica stores."""
    event_type: ClassVar[type[Event]] = Event
    count_keys: ClassVar[tuple[str, ...]] = ("usage", "meta_info", "timings")
    """The keys under which a whole answer has its counts of tokens."""
    stores_answers = False
    framing: ClassVar[tuple[bytes, ...]] = ()
    """Each event that opens or closes a part of an answer, or ends it, has one of these. Others may too."""
    streams_by_default = False
    streams_sse = True

    def __init__(self) -> None:
        self.decode = msgspec.json.Decoder(self.event_type).decode

    def read(self, event: Any, answer: Answer) -> None:
        """Notes what one decoded event, or a whole answer, says."""
        if event.error:
            answer.fail(event.error)
        elif self.has_content(event, answer):
            answer.content_events += 1
        if timings := event.timings:
            answer.count(timings.prompt_n + timings.cache_n, timings.cache_n, timings.predicted_n)
        if counts := event.usage or event.meta_info:
            self.count(counts, answer)

    def read_batch(self, lines: bytes) -> tuple[Piece, int] | None:
        """Decodes many events' JSON at once, one on each line. Gives their text, and how many have any.

        Nearly all events only add to the part that is open. With any other among them, it gives None.
        """
        return None

    def has_content(self, event: Any, answer: Answer) -> bool:
        """Says whether an event carries output, and notes an end or a failure that it tells of."""
        return True

    def count(self, counts: Counts, answer: Answer) -> None:
        details = counts.prompt_tokens_details or counts.input_tokens_details
        answer.count(
            counts.prompt_tokens or counts.input_tokens,
            details.cached_tokens if details else counts.cached_tokens,
            counts.completion_tokens or counts.output_tokens,
        )

    def read_foreign(self, data: bytes, answer: Answer) -> None:
        """Notes an event that is not this API's JSON. The client may have a use for it, so it is content."""
        answer.content_events += 1

    def error_document(self, error: HttpError) -> dict[str, object]:
        return self.error_in_words(error, f"capq: {error}")

    def error_in_words(self, error: HttpError, message: str) -> dict[str, object]:
        return {"error": {"message": message, "type": error.kind, "param": None, "code": error.code or None}}

    def error_answer(self, error: HttpError, request_id: bytes = b"") -> tuple[Head, bytes]:
        """Gives one of capq's own errors as a whole answer."""
        head, body = json_answer(self.error_document(error), error.status)
        if request_id:
            head.headers.append((b"x-request-id", request_id))
        head.headers += error.advice()
        return head, body

    def error_event(self, error: HttpError, last_event: bytes = b"") -> bytes:
        """Gives it as a stream's next event, on which both the OpenAI and the Anthropic SDK raise."""
        return b"event: error\ndata: %b\n\n" % msgspec.json.encode(typed_error(error))

    def error_line(self, error: HttpError) -> bytes:
        """Gives it as a line for a stream of JSON lines."""
        return msgspec.json.encode({"error": f"capq: {error}"}) + b"\n"


def batch_of(piece: Piece, texts: list[Any]) -> tuple[Piece, int]:
    """Fills a piece with the texts of a batch of events, of which some may have none."""
    texts = list(filter(None, texts))
    piece.text = "".join(texts)
    return piece, len(texts)


def typed_error(error: HttpError, message: str = "") -> dict[str, object]:
    return {"type": "error", "error": {"type": error.kind, "message": message or f"capq: {error}"}}


class ErrorBodies(Dialect):
    """Reads the body of an answer whose status says that it failed. SGLang's has its message at the top."""

    event_type = FlatError

    def has_content(self, event: FlatError, answer: Answer) -> bool:
        answer.error_message = str(event.message or "")
        return True


PLAIN: Final = Dialect()
ERROR_BODIES: Final = ErrorBodies()
