"""The headers that every answer gets on its way out, unless the replica has set them."""

from __future__ import annotations

from email.utils import formatdate
from functools import lru_cache
from time import time

from capq.apis.http import Headers


def stamped(headers: Headers) -> Headers:
    """Returns a new list, with `date`, and with the request's id under the name Anthropic's SDK reads."""
    has_date, has_alias, request_id = False, False, b""
    for name, value in headers:
        has_date |= name == b"date"
        has_alias |= name == b"request-id"
        request_id = value if name == b"x-request-id" else request_id
    headers = headers.copy()
    if not has_date:
        headers.append(_date(int(time())))
    if request_id and not has_alias:
        headers.append((b"request-id", request_id))
    return headers


@lru_cache(maxsize=1)
def _date(second: int) -> tuple[bytes, bytes]:
    return b"date", formatdate(second, usegmt=True).encode()
