"""capq's own errors in llm-engine's shape, `{"detail": ...}`."""

from __future__ import annotations

from capq.frontend.endpoints import Api
from capq.frontend.errors import HttpError


class DetailError(HttpError):
    def _document(self, api: Api) -> dict[str, object]:
        return {"detail": str(self)}


def translated(error: HttpError) -> DetailError:
    if error.code == "queue_full":  # the queue has no room at all, so this is `max_concurrency`
        return DetailError(429, "max_concurrency", "Too many requests")
    return DetailError(error.status, error.code, str(error))
