"""APIs in which a request starts a job or stores a file, and later requests name that by its id."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar, Final

from capq.apis.answer import Answer
from capq.apis.dialect import Dialect
from capq.apis.shapes import JobEvent
from capq.engines.engine import RouteKind

UNFINISHED: Final = ("queued", "in_progress", "validating", "finalizing", "cancelling")


class Jobs(Dialect):
    """OpenAI's videos, files and batches."""

    routes: ClassVar[Mapping[str, RouteKind]] = {
        **dict.fromkeys(["/v1/videos", "/v1/videos/{id}/remix", "/v1/batches"], RouteKind.INFERENCE),
        "/v1/files": RouteKind.FREE,
        **{f"/v1/{kind}/{{id}}": RouteKind.FREE for kind in ("videos", "files", "batches")},
        **dict.fromkeys(["/v1/videos/{id}/content", "/v1/files/{id}/content"], RouteKind.FREE),
        "/v1/batches/{id}/cancel": RouteKind.FREE,
    }
    event_type = JobEvent
    stores_answers = True

    def has_content(self, event: JobEvent, answer: Answer) -> bool:
        answer.goes_on = event.status in UNFINISHED
        # A finished batch is known by its id already, but the file that it has made is not.
        made = not answer.goes_on and (event.output_file_id or event.error_file_id)
        answer.id = made or answer.id or event.id
        return True


JOBS: Final = Jobs()
