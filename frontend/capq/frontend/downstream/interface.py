"""The two ends of one request, as a client connection and an exchange see each other."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from capq.apis.errors import HttpError
from capq.apis.http import Head, Headers, Request


class Sink(Protocol):
    """Takes one answer. Every call is harmless once the client has gone."""

    def start(self, head: Head) -> None:
        """Takes the head. `data` or `end` follows at once, so that both can go out in one write."""

    def data(self, data: bytes) -> None: ...

    def end(self, data: bytes, trailers: Headers | None = None) -> None:
        """Takes the last bytes. Only gRPC has trailers, so only HTTP/2 sends them."""

    def abort(self) -> None:
        """Ends the answer so that no client can take it for complete."""


def send_whole(sink: Sink, head: Head, body: bytes) -> None:
    sink.start(head)
    sink.end(body)


class Downstream(Sink, Protocol):
    """The client of one request."""

    def invite_body(self) -> None:
        """Answers `Expect: 100-continue`."""

    def pause_upload(self) -> None: ...

    def resume_upload(self) -> None: ...


class RequestHandler(Protocol):
    """Takes what a client connection tells of one request."""

    def begin(self, data: bytes, end: bool) -> None:
        """Takes as much of the body as came with the head."""

    def client_data(self, data: bytes, end: bool) -> None: ...

    def client_gone(self) -> None: ...

    def client_slow(self, slow: bool) -> None:
        """The client has stopped reading the answer, or reads again."""

    def fail(self, error: HttpError) -> None: ...


OpenHandler = Callable[[Downstream, Request], RequestHandler]
