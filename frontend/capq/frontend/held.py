"""Holds an answer back until the broker knows which replica stores it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from capq.frontend.http import Downstream, Head, Headers


class HeldDownstream:
    """Else the client could name a response's id to another frontend first. T bounds the hold."""

    def __init__(self, client: Downstream) -> None:
        self.invite_body = client.invite_body
        self.pause_upload = client.pause_upload
        self.resume_upload = client.resume_upload
        self._client = client
        self._held: list[Callable[[], None]] | None = []

    def send(self, head: Head | None, data: bytes, end: bool, trailers: Headers | None = None) -> None:
        self._do(partial(self._client.send, head, data, end, trailers))

    def abort(self) -> None:
        self._do(self._client.abort)

    def let_go(self) -> None:
        held, self._held = self._held or [], None
        for call in held:
            call()

    def _do(self, call: Callable[[], None]) -> None:
        if self._held is None:
            call()
        else:
            self._held.append(call)
