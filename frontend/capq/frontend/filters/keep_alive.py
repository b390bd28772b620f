"""Keeps a waiting stream's connection from looking idle to a balancer in front of capq."""

from __future__ import annotations

import json
from contextlib import suppress

from capq.apis.dialect import Dialect
from capq.apis.errors import HttpError
from capq.apis.http import Head, Headers
from capq.frontend.downstream.interface import Downstream
from capq.frontend.filters.filter import Filter

COMMENT = b": waiting\n\n"
MAX_ERROR_BYTES = 64 << 10

_EVENT_STREAM = b"text/event-stream"


class KeepAlive(Filter):
    """Sends a stream's head early. An answer that is no stream then becomes an error event."""

    def __init__(
        self, client: Downstream, dialect: Dialect, request_id: bytes, every_s: float, now: float
    ) -> None:
        super().__init__(client)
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
            (b"content-type", _EVENT_STREAM),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
            (b"x-request-id", self._request_id),
        ]
        self._client.send(None if self._has_head else Head(200, headers, sized=False), COMMENT, False)
        self._due_at, self._has_head = now + self._every_s, True

    def send_event(self, data: bytes) -> None:
        if self._error is None:
            self._client.send_event(data)
        else:
            self.send(None, data, False)

    def send(self, head: Head | None, data: bytes, end: bool, trailers: Headers | None = None) -> None:
        if head and self._has_head:
            if head.status >= 300 or not dict(head.headers).get(b"content-type", b"").startswith(
                _EVENT_STREAM
            ):
                self._error = head.status, bytearray()
            head = None
        self._has_head = True
        if self._error is None:
            self._client.send(head, data, end, trailers)
            return
        status, body = self._error
        body += data[: MAX_ERROR_BYTES - len(body)]
        if end:
            error = HttpError(status if status >= 400 else 502, "", _message_in(body, status))
            self._client.send(None, self._dialect.error_event(error), True)


def _message_in(body: bytearray, status: int) -> str:
    with suppress(ValueError, AttributeError, LookupError, TypeError, RecursionError):
        document = json.loads(body)
        error = document.get("error", document)
        return str(error if isinstance(error, str) else error["message"]).removeprefix("capq: ")
    return f"the replica answered {status}, and with no stream"
