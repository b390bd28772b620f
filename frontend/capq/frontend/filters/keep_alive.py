"""Keeps a waiting stream's connection from looking idle to a balancer in front of capq."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Final

from capq.apis.dialect import Dialect
from capq.apis.errors import HttpError
from capq.apis.http import EVENT_STREAM, Head, Headers
from capq.frontend.downstream.interface import Sink

COMMENT: Final = b": waiting\n\n"
MAX_ERROR_BYTES: Final = 64 << 10


class KeepAlive:
    """Sends a stream's head early. An answer that is no stream then becomes an error event."""

    def __init__(self, sink: Sink, dialect: Dialect, request_id: bytes, every_s: float, now: float) -> None:
        self._sink = sink
        self._dialect = dialect
        self._request_id = request_id
        self._every_s = every_s
        self._due_at = now + every_s
        self._has_head = False
        self._error: tuple[int, bytearray] | None = None

    def tick(self, now: float) -> None:
        """Sends a comment if one is due. It must be called only between events."""
        if now < self._due_at:
            return
        headers = [
            (b"content-type", EVENT_STREAM),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
            (b"x-request-id", self._request_id),
        ]
        if not self._has_head:
            self.start(Head(200, headers, sized=False))
        self._sink.data(COMMENT)
        self._due_at = now + self._every_s

    def start(self, head: Head) -> None:
        if not self._has_head:
            self._has_head = True
            self._sink.start(head)
        elif head.status >= 300 or not dict(head.headers).get(b"content-type", b"").startswith(EVENT_STREAM):
            self._error = head.status, bytearray()

    def data(self, data: bytes) -> None:
        if self._error is None:
            self._sink.data(data)
        else:
            self._error[1].extend(data[: MAX_ERROR_BYTES - len(self._error[1])])

    def end(self, data: bytes, trailers: Headers | None = None) -> None:
        if self._error:
            self.data(data)
            status, body = self._error
            data = self._dialect.error_event(
                HttpError(status if status >= 400 else 502, "", _message_in(body, status))
            )
        self._sink.end(data, trailers)

    def abort(self) -> None:
        self._sink.abort()


def _message_in(body: bytearray, status: int) -> str:
    with suppress(ValueError, AttributeError, LookupError, TypeError, RecursionError):
        document = json.loads(body)
        error = document.get("error", document)
        return str(error if isinstance(error, str) else error["message"]).removeprefix("capq: ")
    return f"the replica answered {status}, and with no stream"
