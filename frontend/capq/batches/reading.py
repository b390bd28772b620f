"""Reads and checks the lines of a batch's input, in the forms in which editors and shells save them."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator
from itertools import count
from typing import Any, Literal, NamedTuple

import msgspec

from capq.apis.endpoints import endpoint_of
from capq.apis.errors import HttpError
from capq.apis.parsing import BodyQuery, summarize
from capq.batches.layout import Problem

MAX_REQUESTS = 50_000
MAX_LINE_LENGTH = 8 << 20
MAX_CUSTOM_ID_LENGTH = 512
# A line's result is one whole answer, and nobody could come back for it.
_DROPPED_FIELDS = ("stream", "stream_options", "background")


class _Line(msgspec.Struct):
    custom_id: str
    url: str
    body: dict[str, msgspec.Raw]
    method: Literal["POST", "post"] = "POST"


class InputRequest(NamedTuple):
    custom_id: str
    body: bytes
    model: str
    block_hashes: bytes


def requests_in(file: io.BufferedReader[Any], endpoint: str) -> Iterator[InputRequest | Problem]:
    """Gives each line that is not blank as a request, or as what is wrong with it."""
    encoding = json.detect_encoding(file.peek(4)[:4])
    # Bad bytes become surrogates, so that the line which has them can be named.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    text, query = (
        io.TextIOWrapper(file, encoding, errors),
        BodyQuery(endpoint_of(endpoint.encode(), {}).generates),
    )
    first_seen: dict[str, int] = {}
    for number in count(1):
        try:
            line = text.readline(MAX_LINE_LENGTH + 1)
        except UnicodeError:
            yield Problem("invalid_encoding", f"the file is not valid {encoding}; save it as UTF-8")
            return
        if not line:
            return
        if len(line.removesuffix("\n")) > MAX_LINE_LENGTH:
            yield Problem("line_too_long", f"a line may have at most {MAX_LINE_LENGTH:,} characters", number)
            return
        # Files that were joined have a byte-order mark in the middle, and DOS's `copy` ends one with Ctrl-Z.
        if not (line := line.strip().strip("\ufeff\x1a")):
            continue
        if len(first_seen) == MAX_REQUESTS:
            yield Problem("too_many_requests", f"a batch may have at most {MAX_REQUESTS:,} requests", number)
            return
        found = _request_in(line, endpoint, query)
        if isinstance(found, Problem):
            found.line = number
        elif (first := first_seen.setdefault(found.custom_id, number)) != number:
            found = Problem(
                "duplicate_custom_id", f"line {first} has the same custom_id", number, "custom_id"
            )
        yield found


def _request_in(text: str, endpoint: str, query: BodyQuery) -> InputRequest | Problem:
    try:
        line = msgspec.json.decode(text.encode(), type=_Line)
        body = msgspec.json.encode({key: raw for key, raw in line.body.items() if key not in _DROPPED_FIELDS})
        summary = summarize(body, query)
    except UnicodeError:
        return Problem("invalid_encoding", "the line is not valid UTF-8; save the file as UTF-8")
    except msgspec.ValidationError as error:
        return Problem(
            "invalid_request", f"a line is an object with custom_id, method, url and body: {error}"
        )
    except (msgspec.DecodeError, RecursionError, HttpError) as error:
        return Problem("invalid_json_line", f"each line must be one whole JSON object: {error}")
    if not 0 < len(line.custom_id) <= MAX_CUSTOM_ID_LENGTH:
        cause = f"custom_id must have 1 to {MAX_CUSTOM_ID_LENGTH} characters"
        return Problem("invalid_custom_id", cause, param="custom_id")
    if line.url != endpoint:
        return Problem("mismatched_endpoint", f"url must be the batch's endpoint, {endpoint}", param="url")
    return InputRequest(
        line.custom_id, body, summary.model, summary.prompt.block_hashes if summary.prompt else b""
    )
