"""Finds the `model` field of a multipart form, without reading its files."""

from __future__ import annotations

import re
from typing import Final

MAX_PARTS: Final = 10_000
MAX_PART_HEAD_BYTES: Final = 8192

_BOUNDARY: Final = re.compile(rb"(?:\r\n)?(--[^\r\n]{1,200})\r\n")
_NAMES_MODEL: Final = re.compile(rb'(?i:content-disposition):[^\r\n]*?; ?name=(?:"model"|model(?=[;\r]))')


def delimiter_of(data: bytes) -> bytes:
    """Gives what stands between the parts of a form. It is empty if the data starts no form."""
    return b"\r\n" + opening[1] if (opening := _BOUNDARY.match(data)) else b""


def model_span(data: bytes, after: int = 0) -> slice | None:
    """Gives where the field's value is, in a form or in the start of one. `after` is the end of a part."""
    if not (opening := _BOUNDARY.match(data)):
        return None
    delimiter, start = b"\r\n" + opening[1], max(after, opening.end(1))
    for _ in range(MAX_PARTS):
        if (end := data.find(delimiter, start)) < 0:
            break
        head_end = data.find(b"\r\n\r\n", start, min(end + 2, start + MAX_PART_HEAD_BYTES))
        if head_end >= 0 and _NAMES_MODEL.search(data, start, head_end + 2):
            return slice(head_end + 4, max(end, head_end + 4))
        start = end + len(delimiter)
    return None
