"""What may pass between a client and a provider. All else is the company's own, on one side or the other."""

from __future__ import annotations

import re
from typing import Final
from urllib.parse import urlsplit

from capq.apis.http import Headers

_SENT: Final = (
    b"content-type",
    b"content-encoding",
    b"accept",
    b"anthropic-version",
    b"anthropic-beta",
    b"openai-beta",
)
_RELAYED: Final = (
    *(b"content-type", b"content-length", b"content-encoding", b"content-disposition", b"cache-control"),
    *(b"retry-after", b"retry-after-ms", b"x-should-retry"),
)
_VERSION: Final = re.compile(r"/v\d[a-z0-9]*(/|$)")


def request_headers(headers: Headers) -> Headers:
    """Keeps the headers that a provider may get. It asks for no compression, since capq reads answers."""
    return [*[each for each in headers if each[0] in _SENT], (b"accept-encoding", b"identity")]


def answer_headers(headers: Headers) -> Headers:
    return [each for each in headers if each[0] in _RELAYED]


def path_at(url: str, route: str, stored_id: str) -> bytes:
    """Gives a route's path below a provider's URL. A URL that has a version of its own replaces `/v1`."""
    path = route.replace("{id}", stored_id).removeprefix("/v1")
    return (path if _VERSION.search(urlsplit(url).path) else f"/v1{path}").encode()
