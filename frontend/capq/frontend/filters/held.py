"""A sink that can hold an answer back for a moment."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from capq.apis.http import Head, Headers
from capq.frontend.downstream.interface import Sink


class Holdable(Sink):
    """Passes an answer on, except between `hold` and `let_go`."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._held: list[Callable[[], None]] | None = None

    def start(self, head: Head) -> None:
        self._pass(partial(self._sink.start, head))

    def data(self, data: bytes) -> None:
        if self._held is None:
            self._sink.data(data)
        else:
            self._held.append(partial(self._sink.data, data))

    def end(self, data: bytes, trailers: Headers | None = None) -> None:
        self._pass(partial(self._sink.end, data, trailers))

    def abort(self) -> None:
        self._pass(self._sink.abort)

    def hold(self) -> None:
        self._held = self._held or []

    def let_go(self) -> None:
        held, self._held = self._held or [], None
        for call in held:
            call()

    def _pass(self, call: Callable[[], None]) -> None:
        if self._held is None:
            call()
        else:
            self._held.append(call)
