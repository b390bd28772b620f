"""A dialect is all that one API looks like: its routes, its answers, and the shape of its errors.

A dialect judges decoded events and documents, never raw text. So nothing that a model writes can pass for an
error, an end or a count.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec
from msgspec import Struct

from capq.apis.errors import HttpError
from capq.apis.http import Head, json_answer
from capq.engines.engine import RouteKind
from capq.protocol.messages import NO_USAGE, UINT32_MAX, Usage

UNDECODABLE = (msgspec.MsgspecError, UnicodeDecodeError, RecursionError)
ABORTED, OVERLOADED = 502, 503
NOT_PLAIN_TEXT = "the answer has more than plain text, such as reasoning or a tool call"

_STATUS_OF_KIND = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "context_length_exceeded": 400,
    "BadRequestError": 400,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "overloaded_error": OVERLOADED,
}


class Transcript(Struct, gc=False):
    """The text that a stream has given its client, kept so that another replica can go on from there."""

    text: bytearray = bytearray()  # In UTF-8.
    events: int = 0
    last_number: int | None = None  # Where the API numbers its events.
    obstacle: str = ""  # Why the stream cannot be continued, if it cannot.

    def add(self, text: str, events: int = 1) -> None:
        self.text += text.encode()
        self.events += events

    def spoil(self, obstacle: str) -> None:
        self.text.clear()
        self.obstacle = self.obstacle or obstacle


class Answer(Struct, gc=False):
    """What has been read of one answer."""

    id: str = ""  # The name by which a later request may refer to it.
    content_events: int = 0  # Each carries about one token.
    promises_end: bool = False  # It is in an API whose streams close with a certain event.
    is_closing: bool = False  # It has had an event that closes its text.
    has_ended: bool = False
    goes_on: bool = False  # It says that the replica is still working on what it stores under `id`.
    error_status: int = 0  # The HTTP status that fits an error inside the answer.
    error_message: str = ""
    usage: Usage = NO_USAGE
    transcript: Transcript | None = None

    def fail(self, error: Any) -> None:
        """Takes an engine's error object, or its bare message."""
        self.error_status = error_status(error)
        self.error_message = str(error.get("message", "") if isinstance(error, dict) else error)

    def count(self, prompt: int | None, cached: int | None, output: int | None) -> None:
        """Takes an engine's counts. One that is missing or zero leaves the earlier count standing."""
        old = self.usage
        prompt = _bounded(prompt or old.prompt_tokens)
        cached = _bounded(cached or old.cached_tokens, prompt)
        self.usage = Usage(prompt, cached, _bounded(output or old.output_tokens))


class TokenDetails(Struct, gc=False):
    cached_tokens: int | None = None


class Counts(Struct, gc=False):
    """A `usage` object, in any API's spelling."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: TokenDetails | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: TokenDetails | None = None
    cached_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None

    @property
    def shows_abort(self) -> bool:
        """Whether a prompt got no token, not even one to stop. In some APIs vLLM gives no other sign."""
        return bool(self.input_tokens) and self.output_tokens == 0

    def add_to(self, answer: Answer) -> None:
        details = self.prompt_tokens_details or self.input_tokens_details
        answer.count(
            self.prompt_tokens or self.input_tokens,
            details.cached_tokens if details else self.cached_tokens,
            self.completion_tokens or self.output_tokens,
        )


class Timings(Struct, gc=False):
    """llama.cpp's counts, which it sends unasked."""

    cache_n: int = 0
    prompt_n: int = 0
    predicted_n: int = 0


class Event(Struct, gc=False):
    """The fields that any API's event or whole answer may have. Decoding skips all others unread."""

    error: Any = None
    usage: Counts | None = None
    meta_info: Counts | None = None  # SGLang's name for `usage` on its own routes.
    timings: Timings | None = None


class TextEvent(Struct, gc=False):
    """The base of an event that has only content. It does not decode if it has any field of `Event`."""

    error: None = None
    usage: None = None
    meta_info: None = None
    timings: None = None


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
    text_event_start = b""
    """How an event that has only text begins, up to its JSON, if `read_texts` can read such events."""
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
            if (transcript := answer.transcript) and not (transcript.obstacle or answer.error_status):
                if not answer.is_closing:
                    self.transcribe(event, transcript)
                elif not answer.has_ended:  # Text that comes with the end is withheld with it.
                    transcript.spoil(NOT_PLAIN_TEXT)
        if timings := event.timings:
            answer.count(timings.prompt_n + timings.cache_n, timings.cache_n, timings.predicted_n)
        if counts := event.usage or event.meta_info:
            self.count(counts, answer)

    def read_texts(self, lines: bytes, answer: Answer) -> list[str]:
        """Decodes many events' JSON at once, one on each line, and gives the texts of those with content.

        Nearly all events have text and nothing else. For any other it raises one of `UNDECODABLE`.
        """
        raise NotImplementedError

    def count_contents(self, lines: bytes, answer: Answer) -> int:
        """Counts those with content, where their text is not wanted. It may take reasoning and calls too."""
        return len(self.read_texts(lines, answer))

    def has_content(self, event: Any, answer: Answer) -> bool:
        """Says whether an event carries output, and notes an end or a failure that it tells of."""
        return True

    def transcribe(self, event: Any, transcript: Transcript) -> None:
        """Adds the text of an event that has content."""
        transcript.spoil(NOT_PLAIN_TEXT)

    def count(self, counts: Counts, answer: Answer) -> None:
        counts.add_to(answer)

    def read_foreign(self, data: bytes, answer: Answer) -> None:
        """Notes an event that is not this API's JSON. The client may have a use for it, so it is content."""
        answer.content_events += 1
        if answer.transcript:
            answer.transcript.spoil(NOT_PLAIN_TEXT)

    def error_document(self, error: HttpError) -> dict[str, object]:
        return {"error": {"message": f"capq: {error}", "type": error.kind, "param": None, "code": error.code}}

    def error_answer(self, error: HttpError, request_id: bytes = b"") -> tuple[Head, bytes]:
        """Gives one of capq's own errors as a whole answer."""
        head, body = json_answer(self.error_document(error), error.status)
        if request_id:
            head.headers.append((b"x-request-id", request_id))
        head.headers += error.advice()
        return head, body

    def error_event(self, error: HttpError) -> bytes:
        """Gives it as the one server-sent event that makes both the OpenAI and the Anthropic SDK raise."""
        return b"event: error\ndata: %b\n\n" % msgspec.json.encode(typed_error(error))

    def error_line(self, error: HttpError) -> bytes:
        """Gives it as a line for a stream of JSON lines."""
        return msgspec.json.encode({"error": f"capq: {error}"}) + b"\n"


def typed_error(error: HttpError) -> dict[str, object]:
    return {"type": "error", "error": {"type": error.kind, "message": f"capq: {error}"}}


def error_status(error: Any) -> int:
    """Finds the HTTP status that fits an engine's error object, or its bare message."""
    fields = error if isinstance(error, dict) else {"message": error}
    if type(code := fields.get("code")) is int and 400 <= code < 600:
        return code
    for kind in (code, fields.get("type")):
        if status := _STATUS_OF_KIND.get(str(kind)):
            return status
    # TGI gives every error in a stream the status 422, so only its message tells of an overload.
    if "overloaded" in str(fields.get("message")).lower():
        return OVERLOADED
    return 422 if fields.get("http_status_code") == 422 else 500


def _bounded(count: int, most: int = UINT32_MAX) -> int:
    return 0 if count < 0 else most if count > most else count


class _FlatError(Event, gc=False):
    message: Any = None


class ErrorBodies(Dialect):
    """Reads the body of an answer whose status says that it failed. SGLang's has its message at the top."""

    event_type = _FlatError

    def has_content(self, event: _FlatError, answer: Answer) -> bool:
        answer.error_message = str(event.message or "")
        return True


PLAIN, ERROR_BODIES = Dialect(), ErrorBodies()
