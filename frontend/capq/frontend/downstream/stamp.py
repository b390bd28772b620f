"""The headers that every answer gets on its way out, unless the replica has set them."""

from __future__ import annotations

from email.utils import formatdate
from functools import lru_cache
from time import time

from capq.apis.http import Headers


def stamped(headers: Headers) -> Headers:
    """Returns a new list, with `date`, and with the request's id under the name Anthropic's SDK reads."""
    fields, headers = dict(headers), [*headers]
    if b"date" not in fields:
        headers.append(_date(int(time())))
    if b"x-request-id" in fields and b"request-id" not in fields:
        headers.append((b"request-id", fields[b"x-request-id"]))
    return headers


@lru_cache(maxsize=1)
def _date(second: int) -> tuple[bytes, bytes]:
    return b"date", formatdate(second, usegmt=True).encode()
