"""gRPC. Its messages are opaque to capq, and its status comes in trailers."""

from __future__ import annotations

from typing import Final
from urllib.parse import quote

from capq.apis.dialect import Dialect
from capq.apis.errors import HttpError
from capq.apis.http import Head, Headers, whole_answer

UNAVAILABLE: Final = (b"grpc-status", b"14")

_CODES: Final = {400: 3, 401: 16, 403: 7, 404: 5, 408: 4, 413: 8, 429: 8, 431: 8, 504: 4}


class Grpc(Dialect):
    def error_answer(self, error: HttpError, request_id: bytes = b"") -> tuple[Head, bytes]:
        head, body = whole_answer(200, b"application/grpc", b"")
        head.headers += [(b"x-request-id", request_id), *error_trailers(error)]
        return head, body


def error_trailers(error: HttpError) -> Headers:
    status = (b"grpc-status", b"%d" % _CODES[error.status]) if error.status in _CODES else UNAVAILABLE
    return [status, (b"grpc-message", quote(f"capq: {error}", safe=" :;,'()/").encode())]


GRPC: Final = Grpc()
