"""The filter for a request that went to its server as a chat, though its client speaks another API."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final

from capq.apis.answer import Answer
from capq.apis.dialect import ERROR_BODIES, Dialect
from capq.apis.errors import TOO_LONG, HttpError
from capq.apis.events import SseSplitter
from capq.apis.http import EVENT_STREAM, Head, Headers, json_answer, without
from capq.apis.neutral import Inexpressible
from capq.apis.readers import MAX_EVENT_BYTES, DocumentReader, error_in
from capq.apis.translation.translator import Translator
from capq.engines import PLAIN_SERVICE
from capq.frontend.downstream.interface import Sink, send_whole

MAX_QUOTED_BYTES: Final = 2000  # Of an error that is not JSON.

_OF_THE_BODY: Final = (b"content-type", b"content-length", b"etag")


class Translated(Sink):
    """Takes a chat's answer in any form: a stream, a document or an error. The client gets its own form.

    The head waits for the first output, so that an error before that still has its status.
    """

    def __init__(
        self,
        sink: Sink,
        translator: Translator,
        dialect: Dialect,
        length_errors: tuple[str, ...],
        on_failure: Callable[[HttpError], None],
        *,
        streams: bool,
    ) -> None:
        """`on_failure` is for an answer that cannot be translated. It must lead to `fail`."""
        self._sink = sink
        self._translator = translator
        self._dialect = dialect
        self._length_errors = length_errors + PLAIN_SERVICE.length_errors
        self._on_failure: Callable[[HttpError], None] | None = on_failure
        self._streams = streams
        self._head = Head(0, [])
        self._splitter: SseSplitter | None = None
        self._document = bytearray()
        self._has_started = self._has_ended = False

    def start(self, head: Head) -> None:
        self._head = head
        if head.status < 300 and dict(head.headers).get(b"content-type", b"").startswith(EVENT_STREAM):
            self._splitter = SseSplitter()

    def data(self, data: bytes) -> None:
        self._take(data, False)

    def end(self, data: bytes, trailers: Headers | None = None) -> None:
        self._take(data, True)

    def abort(self) -> None:
        self._sink.abort()

    def fail(self, error: HttpError) -> None:
        """Ends the answer with one of capq's own errors."""
        self._end_in_error(error.status, error.code, f"capq: {error}", error.advice())

    def _take(self, data: bytes, end: bool) -> None:
        if self._has_ended:
            return None
        answer, events = self._translator.answer, b""
        try:
            for payload in self._payloads(data, end):
                events += b"" if answer.error_status else self._translator.take(payload)
            if end and not answer.error_status:
                last_events, document = self._translator.end()
                return self._finish(events + last_events, document)
        except (Inexpressible, UnicodeEncodeError) as lack:
            self._send(events)
            assert self._on_failure
            cause = str(lack) if isinstance(lack, Inexpressible) else "its answer has half a character"
            return self._on_failure(HttpError(502, "replica_failed", f"the replica failed: {cause}"))
        self._send(events)
        if end:
            self._pass_error(answer)
        return None

    def _payloads(self, data: bytes, end: bool) -> list[bytes]:
        """Gives the JSON of each event that is now whole. An error goes to the translator's `answer`."""
        answer = self._translator.answer
        if splitter := self._splitter:
            events = splitter.feed(data, end)
            if len(splitter.unfinished) > MAX_EVENT_BYTES:
                raise Inexpressible("one of its events is too large")
            for name, payload in events:
                if name == b"error":
                    answer.fail(error_in(payload))
            return [payload for _, payload in events]
        self._document += data
        if len(self._document) > MAX_EVENT_BYTES:
            raise Inexpressible("its answer is too large")
        if not end or self._head.status < 300:
            return [bytes(self._document)] if end else []
        reader = DocumentReader(ERROR_BODIES)
        reader.feed(bytes(self._document), True)
        text = self._document[:MAX_QUOTED_BYTES].decode(errors="replace")
        answer.error_status, answer.error_code = self._head.status, reader.answer.error_code
        answer.error_message = (
            reader.answer.error_message or text or f"the replica answered {self._head.status}"
        )
        return []

    def _send(self, events: bytes) -> None:
        if events and self._streams:
            if not self._has_started:
                self._has_started = True
                self._sink.start(Head(200, [(b"content-type", EVENT_STREAM), *self._headers()], sized=False))
            self._sink.data(events)

    def _finish(self, events: bytes, document: object) -> None:
        self._send(events)
        self._close(b"" if self._streams else None, 200, document, [])

    def _pass_error(self, answer: Answer) -> None:
        """Keeps the server's own words, since agents compact a conversation on those for "too long"."""
        message, status = answer.error_message or "the replica aborted the request", answer.error_status
        is_too_long = status < 500 and any(words in message for words in self._length_errors)
        code = TOO_LONG if is_too_long else answer.error_code.partition(" ")[0]
        self._end_in_error(status if status >= 400 else 502, code, message, [])

    def _end_in_error(self, status: int, code: str, message: str, advice: Headers) -> None:
        if not self._has_ended:
            events = self._translator.fail(status, code, message) if self._has_started else None
            self._close(
                events, status, self._dialect.error_in_words(HttpError(status, code, ""), message), advice
            )

    def _close(self, last_events: bytes | None, status: int, document: object, advice: Headers) -> None:
        self._has_ended, self._on_failure = True, None  # The cycle would wait for the garbage collector.
        if last_events is not None:
            return self._sink.end(last_events)
        head, body = json_answer(document, status)
        head.headers += self._headers() + advice
        return send_whole(self._sink, head, body)

    def _headers(self) -> Headers:
        return without(self._head.headers, _OF_THE_BODY)
