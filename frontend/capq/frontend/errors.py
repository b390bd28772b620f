"""capq's own errors, in the shape of the API that was called."""

from __future__ import annotations

import math
import random
from urllib.parse import quote

import msgspec

from capq.frontend.endpoints import Api
from capq.frontend.http import Head, Headers
from capq.protocol.messages import Refusal, RefusalReason

RETRY_AFTER_MS = (1000, 3000)  # SDKs obey it to the letter, so the jitter has to come from us
LONGEST_RETRY_AFTER_MS = 60_000  # SDKs ignore more, or give up at once

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    502: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_GRPC_CODES = {400: 3, 401: 16, 403: 7, 404: 5, 408: 4, 413: 8, 429: 8, 431: 8, 504: 4}
_GRPC_UNAVAILABLE = 14
_REFUSAL_STATUS = {RefusalReason.INVALID: 400, RefusalReason.FORBIDDEN: 403, RefusalReason.RATE_LIMITED: 429}


class HttpError(Exception):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.retry_after_s = 0.0  # where it is known
        self.headers: Headers = [(b"www-authenticate", b"Bearer")] if status == 401 else []

    def answer(self, api: Api, request_id: bytes = b"") -> tuple[Head, bytes]:
        if api is Api.GRPC:
            head, body = whole_answer(200, b"application/grpc", b"")
            head.headers += [(b"x-request-id", request_id), *self.trailers()]
            return head, body
        head, body = whole_answer(self.status, b"application/json", msgspec.json.encode(self._document(api)))
        if request_id:
            head.headers.append((b"x-request-id", request_id))
        if self.status in (429, 502, 503):
            pause_ms = self._pause_ms()
            head.headers.append((b"retry-after", b"%d" % math.ceil(pause_ms / 1000)))
            head.headers.append((b"retry-after-ms", b"%d" % pause_ms))
        head.headers += self.headers
        return head, body

    def event(self) -> bytes:
        """The one frame that makes the OpenAI and the Anthropic SDK raise, whatever the API."""
        return b"event: error\ndata: %b\n\n" % msgspec.json.encode(self._document(Api.ANTHROPIC))

    def line(self) -> bytes:
        """The same for a stream of JSON lines."""
        return msgspec.json.encode(self._document(Api.OLLAMA)) + b"\n"

    def trailers(self) -> Headers:
        """The same for a gRPC call."""
        return [
            (b"grpc-status", b"%d" % _GRPC_CODES.get(self.status, _GRPC_UNAVAILABLE)),
            (b"grpc-message", quote(f"capq: {self}", safe=" :;,'()/").encode()),
        ]

    def _pause_ms(self) -> int:
        if not self.retry_after_s:
            return random.randint(*RETRY_AFTER_MS)
        return min(LONGEST_RETRY_AFTER_MS, math.ceil(self.retry_after_s * random.uniform(1000, 1200)))

    def _document(self, api: Api) -> dict[str, object]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")
        message = f"capq: {self}"
        if api is Api.ANTHROPIC:
            return {"type": "error", "error": {"type": kind, "message": message}}
        if api is Api.OLLAMA:
            return {"error": message}
        return {"error": {"message": message, "type": kind, "param": None, "code": self.code}}


def whole_answer(status: int, content_type: bytes, body: bytes) -> tuple[Head, bytes]:
    return Head(status, [(b"content-type", content_type), (b"content-length", b"%d" % len(body))]), body


def refused(refusal: Refusal) -> HttpError:
    error = HttpError(_REFUSAL_STATUS.get(refusal.reason, 503), refusal.reason.name.lower(), refusal.message)
    error.retry_after_s = refusal.retry_after_s
    error.headers = [
        (f"x-ratelimit-{name}".encode(), value.encode()) for name, value in refusal.rates.items()
    ]
    return error


def replica_failed(url: str, cause: str) -> HttpError:
    return HttpError(502, "replica_failed", f"replica {url} failed: {cause}")


def timed_out(timer: str, seconds: float) -> HttpError:
    if timer == "routes":
        return HttpError(503, "no_broker", f"the pools are not known after {seconds:g} s; is the broker up?")
    status = {"queue": 503, "head": 408, "body": 408}.get(timer, 504)
    return HttpError(status, f"{timer}_timeout", f"the {timer} timer ran out after {seconds:g} s")


def over_limit(status: int, limit: str, what: str, value: int) -> HttpError:
    return HttpError(status, limit, f"{what} (frontend.limits.{limit} is {value})")


def malformed(cause: str) -> HttpError:
    return HttpError(400, "bad_request", cause)
