"""Reads and checks what clients ask of the API, apart from a file's content. It raises HttpError."""

from __future__ import annotations

import re
from time import time
from typing import Annotated, Literal
from urllib.parse import parse_qsl

import msgspec
from msgspec import Meta, Struct

from capq.admission.request import ClientRequest
from capq.apis.errors import malformed
from capq.batches.layout import BATCH, KEPT_S, Batch, new_id
from capq.batches.shelf import Paging

ENDPOINTS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings")
MAX_WINDOW_S = 7 * 86400
_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86400}

_Metadata = dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]]


class _Expiry(Struct):
    seconds: Annotated[int, Meta(ge=3600, le=KEPT_S)]
    anchor: Literal["created_at"] = "created_at"


class _NewBatch(Struct):
    input_file_id: str
    endpoint: str
    completion_window: str = "24h"
    metadata: Annotated[_Metadata, Meta(max_length=16)] | None = None
    output_expires_after: _Expiry | None = None


def new_batch(request: ClientRequest, body: bytes, mark: str) -> Batch:
    try:
        asked = msgspec.json.decode(body, type=_NewBatch)
    except (ValueError, RecursionError) as error:
        raise malformed(f"the body does not describe a batch: {error}") from None
    if asked.endpoint not in ENDPOINTS:
        raise malformed(f"endpoint must be one of: {', '.join(ENDPOINTS)}")
    window = re.fullmatch(r"([0-9]{1,6})([smhd])", asked.completion_window)
    if not 0 < (window_s := int(window[1]) * _UNITS_S[window[2]] if window else 0) <= MAX_WINDOW_S:
        raise malformed("completion_window must be a time such as 24h or 30m, of at most 7d")
    now = int(time())
    return Batch(
        id=new_id(BATCH, mark),
        tenant=request.tenant.name,
        key_id=request.key_id,
        prefix=request.endpoint.prefix,
        endpoint=asked.endpoint,
        input_file_id=asked.input_file_id,
        completion_window=asked.completion_window,
        created_at=now,
        expires_at=now + window_s,
        output_kept_s=asked.output_expires_after.seconds if asked.output_expires_after else KEPT_S,
        metadata=asked.metadata,
    )


def kept_s(fields: dict[str, str]) -> int:
    """Reads an upload's `expires_after`."""
    given = {key: value for key in ("seconds", "anchor") if (value := fields.get(f"expires_after[{key}]"))}
    try:
        return msgspec.convert(given, _Expiry, strict=False).seconds if given else KEPT_S
    except msgspec.ValidationError as error:
        raise malformed(f"expires_after is not valid: {error}") from None


def query_of(request: ClientRequest) -> dict[str, str]:
    return dict(parse_qsl(request.head.target.partition(b"?")[2].decode("latin-1")))


def paging(query: dict[str, str], default: int, most: int) -> Paging:
    limit, order = query.get("limit", str(default)), query.get("order", "desc")
    if not (re.fullmatch("[0-9]{1,6}", limit) and 0 < int(limit) <= most):
        raise malformed(f"limit must be from 1 to {most}")
    if order not in ("asc", "desc"):
        raise malformed("order must be asc or desc")
    return Paging(query.get("after", ""), int(limit), order == "asc")
