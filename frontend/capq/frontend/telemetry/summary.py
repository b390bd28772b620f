"""What is told of a finished request, in the access log and in its trace. It holds no key and no prompt."""

from __future__ import annotations

from msgspec import Struct


class Summary(Struct, kw_only=True, omit_defaults=True, gc=False):
    """docs/request-records.md explains each field. Their names are those of the access log."""

    time: str
    request_id: str
    client: str
    method: str
    path: str  # without the query, which may hold a key
    status: int
    error: str = ""
    tenant: str = ""
    key: str = ""
    pool: str = ""
    model: str = ""
    replica: str = ""
    prefill_replica: str = ""
    retries: int = 0
    resumes: int = 0
    not_resumed: str = ""
    queue_ms: float
    first_token_ms: float | None = None
    duration_ms: float
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    estimated: bool = False
    trace_id: str = ""
