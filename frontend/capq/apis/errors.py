"""capq's own errors. The dialect of the request gives each its shape."""

from __future__ import annotations

import math
import random

from capq.apis.http import Headers
from capq.protocol.enums import RefusalReason
from capq.protocol.messages import Refusal

RETRY_AFTER_MS = (1000, 3000)  # SDKs obey it to the letter, so the jitter has to come from capq.
MAX_RETRY_AFTER_MS = 60_000  # SDKs ignore more, or give up at once.
# Clients act on these codes, which are OpenAI's.
NO_CREDIT, TOO_LONG = "insufficient_quota", "context_length_exceeded"

_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    502: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_REFUSAL_STATUS = {
    RefusalReason.NOT_FOUND: 404,
    RefusalReason.INVALID: 400,
    RefusalReason.FORBIDDEN: 403,
    RefusalReason.RATE_LIMITED: 429,
    RefusalReason.PROVIDER_LIMITED: 429,
    RefusalReason.INSUFFICIENT_QUOTA: 429,
}


class HttpError(Exception):
    """An error for the client. `code` names its cause in metrics and the access log too."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(status, code, message)
        self.status = status
        self.code = code
        self.retry_after_s = 0.0  # Zero where it is not known.
        self.headers: Headers = [(b"www-authenticate", b"Bearer")] if status == 401 else []

    def __str__(self) -> str:
        return str(self.args[2])

    @property
    def kind(self) -> str:
        """The `type` that OpenAI's and Anthropic's errors have for its status."""
        return _KINDS.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")

    def advice(self) -> Headers:
        """Gives the headers that tell the client what to do next."""
        if self.code == NO_CREDIT:  # SDKs would try again, as after any 429.
            return [(b"x-should-retry", b"false"), *self.headers]
        if self.status not in (429, 502, 503):
            return self.headers
        pause_ms = random.randint(*RETRY_AFTER_MS)
        if self.retry_after_s:
            pause_ms = min(MAX_RETRY_AFTER_MS, math.ceil(self.retry_after_s * random.uniform(1000, 1200)))
        pause = [(b"retry-after", b"%d" % math.ceil(pause_ms / 1000)), (b"retry-after-ms", b"%d" % pause_ms)]
        return pause + self.headers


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


def internal_error() -> HttpError:
    return HttpError(500, "internal_error", "this frontend failed, and its log says why")


def malformed(cause: str) -> HttpError:
    return HttpError(400, "bad_request", cause)


def pool_not_allowed(tenant: str) -> HttpError:
    cause = f"tenant {tenant!r} may not use this model or path, since its `pools` lacks the pool that has it"
    return HttpError(403, "pool_not_allowed", cause)
