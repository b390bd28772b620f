"""Ollama's native API, whose streams are lines of JSON."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar, Final

from capq.apis.answer import Answer
from capq.apis.dialect import Dialect
from capq.apis.errors import HttpError
from capq.apis.shapes import OllamaLine
from capq.engines.engine import RouteKind


class Ollama(Dialect):
    routes: ClassVar[Mapping[str, RouteKind]] = {
        **dict.fromkeys(["/api/chat", "/api/generate"], RouteKind.GENERATION),
        **dict.fromkeys(["/api/embed", "/api/embeddings"], RouteKind.INFERENCE),
    }
    event_type = OllamaLine
    framing = (b'done":true', b'done": true')
    streams_by_default = True
    streams_sse = False
    count_keys = ("prompt_eval_count", "prompt_eval_cached_count", "eval_count")

    def has_content(self, event: OllamaLine, answer: Answer) -> bool:
        answer.promises_end |= event.done is not None
        if event.done is not False:
            answer.count(event.prompt_eval_count, event.prompt_eval_cached_count, event.eval_count)
        answer.has_ended = answer.is_over = answer.is_over or bool(event.done)
        return not event.done

    def error_document(self, error: HttpError) -> dict[str, object]:
        return {"error": f"capq: {error}"}


OLLAMA: Final = Ollama()
