"""A client whose answer can be held back for a moment."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from capq.apis.http import Head, Headers
from capq.frontend.downstream.interface import Downstream
from capq.frontend.filters.filter import Filter


class Holdable(Filter):
    """Passes an answer on to the client, except between `hold` and `let_go`."""

    def __init__(self, client: Downstream) -> None:
        super().__init__(client)
        self._held: list[Callable[[], None]] | None = None

    def send(self, head: Head | None, data: bytes, end: bool, trailers: Headers | None = None) -> None:
        if self._held is None:
            self._client.send(head, data, end, trailers)
        else:
            self._held.append(partial(self._client.send, head, data, end, trailers))

    def send_event(self, data: bytes) -> None:
        if self._held is None:
            self._client.send_event(data)
        else:
            self.send(None, data, False)

    def abort(self) -> None:
        if self._held is None:
            self._client.abort()
        else:
            self._held.append(self._client.abort)

    def hold(self) -> None:
        self._held = self._held or []

    def let_go(self) -> None:
        held, self._held = self._held or [], None
        for call in held:
            call()
