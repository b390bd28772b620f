"""capq's own errors in llm-engine's shape, `{"detail": ...}`."""

from __future__ import annotations

from typing import Final

import msgspec

from capq.apis.dialect import Dialect
from capq.apis.errors import HttpError


class _LlmEngine(Dialect):
    def error_document(self, error: HttpError) -> dict[str, object]:
        return {"detail": str(error)}

    def error_event(self, error: HttpError, last_event: bytes = b"") -> bytes:
        return b"event: error\ndata: " + self.error_line(error) + b"\n"

    def error_line(self, error: HttpError) -> bytes:
        return msgspec.json.encode(self.error_document(error)) + b"\n"


LLM_ENGINE: Final = _LlmEngine()


def shape_error(error: HttpError) -> tuple[HttpError, Dialect]:
    if error.code == "queue_full":  # The queue has no room at all, so this is `max_concurrency`.
        error = HttpError(429, "max_concurrency", "Too many requests")
    return error, LLM_ENGINE
