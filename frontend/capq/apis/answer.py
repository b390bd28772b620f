"""What has been read of one answer, whatever its API."""

from __future__ import annotations

from typing import Any, Final

from capq.protocol.messages import NO_USAGE, UINT32_MAX, Usage

ABORTED: Final = 502
OVERLOADED: Final = 503

_STATUS_OF_KIND: Final = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "context_length_exceeded": 400,
    "BadRequestError": 400,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "insufficient_quota": 429,
    "overloaded_error": OVERLOADED,
    "server_is_overloaded": OVERLOADED,
}


class Answer:
    """What has been read of one answer."""

    def __init__(self) -> None:
        self.id = ""  # The name by which a later request may refer to it.
        self.content_events = 0  # Each carries about one token.
        self.promises_end = False  # It is in an API whose streams close with a certain event.
        self.ends_by_token = False  # Only a limit, or a token that has no text, can finish it.
        self.counts_end_token = False  # Its engine is known to count such a token.
        self.is_framing = False  # An event has opened or closed a part of it.
        self.has_ended = False  # It has said why the model stopped,
        self.is_over = False  # and it has had its last event.
        self.goes_on = False  # It says that the replica is still working on what it stores under `id`.
        self.error_status = 0  # The HTTP status that fits an error inside the answer.
        self.error_message = ""
        self.error_code = ""  # Its error's `code` and `type`, where those are words, with a space between.
        self.is_strict = False  # An event that is no JSON is a failure, and not something for the client.
        self.tells_error = False  # It says so in a way that SDKs raise. Engines dress an abort up as an end.
        self.usage: Usage = NO_USAGE

    def fail(self, error: Any) -> None:
        """Takes an engine's error object, or its bare message."""
        self.error_status, self.tells_error = error_status(error), True
        self.error_message = str(error.get("message", "") if isinstance(error, dict) else error)
        kinds = (error.get("code"), error.get("type")) if isinstance(error, dict) else ()
        self.error_code = " ".join([kind for kind in kinds if isinstance(kind, str)])

    def count(self, prompt: int | None, cached: int | None, output: int | None) -> None:
        """Takes an engine's counts. One that is missing or zero leaves the earlier count standing."""
        old = self.usage
        prompt = _bounded(prompt or old.prompt_tokens)
        cached = _bounded(cached or old.cached_tokens, prompt)
        self.usage = Usage(prompt, cached, _bounded(output or old.output_tokens))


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
