"""What the filters have in common."""

from __future__ import annotations

from capq.apis.http import Head, Headers
from capq.frontend.downstream.interface import Downstream


class Filter:
    """Passes every call on to the client, but for what is sent, which each filter handles itself."""

    def __init__(self, client: Downstream) -> None:
        self._client = client

    def send(self, head: Head | None, data: bytes, end: bool, trailers: Headers | None = None) -> None:
        raise NotImplementedError

    def send_event(self, data: bytes) -> None:
        self.send(None, data, False)

    def abort(self) -> None:
        self._client.abort()

    def invite_body(self) -> None:
        self._client.invite_body()

    def pause_upload(self) -> None:
        self._client.pause_upload()

    def resume_upload(self) -> None:
        self._client.resume_upload()
