"""A request that the worker serves itself, in a task, once its tenant is known."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Protocol

from capq.admission.request import ClientRequest
from capq.apis import errors
from capq.apis.errors import HttpError
from capq.apis.http import Head
from capq.frontend.downstream.interface import Downstream, Sink, send_whole
from capq.protocol.messages import CLIENT_LEFT, PoolRoute

SLICE_BYTES = 256 << 10


class OwnApi(Protocol):
    """Files and batches. `capq.batches` provides it."""

    @property
    def is_in_use(self) -> bool:
        """Whether it has a store, in which clients may have something."""

    def replicas_have_it(self, pool: PoolRoute, urls: list[str]) -> bool | None:
        """Says whether a pool's servers at these URLs may have the API. Gives None while it asks."""

    async def serve(self, call: OwnCall) -> None:
        """Answers one request. Raises HttpError."""

    async def run(self, is_stopping: Callable[[], bool]) -> None:
        """Does its work in the background, until it is cancelled."""


class OwnCall:
    """Lets a coroutine read an exchange's body and write its answer, each at the pace of the slower side."""

    def __init__(
        self,
        request: ClientRequest,
        client: Downstream,
        sink: Sink,
        finish: Callable[[int], None],
        body_timeout_s: float,
    ) -> None:
        self.request = request
        self.has_begun = False  # Its client has the head of an answer.
        self._client = client
        self._sink = sink
        self._finish = finish
        self._body_timeout_s = body_timeout_s
        self._changed = asyncio.Event()
        self._is_client_slow = self._is_closed = False
        self._task: asyncio.Task[object] | None = None

    # Its exchange calls these.

    def run_in(self, task: asyncio.Task[object]) -> None:
        self._task = task

    def body_grew(self) -> None:
        self._changed.set()

    def client_slow(self, slow: bool) -> None:
        self._is_client_slow = slow
        self._changed.set()

    def close(self) -> None:
        self._is_closed = True
        self._changed.set()
        if self._task:
            self._task.cancel()

    # The API calls these.

    async def body(self) -> AsyncIterator[bytes]:
        """Gives the body in slices. Raises HttpError."""
        body = self.request.body
        while not self._is_closed:
            if data := body.take():
                for start in range(0, len(data), SLICE_BYTES):
                    yield data[start : start + SLICE_BYTES]
                    await asyncio.sleep(0)
            elif body.is_complete:
                return
            else:
                self._changed.clear()
                self._client.resume_upload()
                try:
                    async with asyncio.timeout(self._body_timeout_s or None):
                        await self._changed.wait()
                except TimeoutError:
                    raise errors.timed_out("body", self._body_timeout_s) from None
        raise HttpError(CLIENT_LEFT, "client_left", "the request has ended")

    def answer(self, head: Head, body: bytes) -> None:
        head.headers.append((b"x-request-id", self.request.id.encode()))
        self._finish(head.status)
        send_whole(self._sink, head, body)

    async def stream(self, head: Head, pieces: Iterable[Awaitable[bytes]]) -> None:
        for piece in pieces:
            data = await piece
            if not self.has_begun:
                self.has_begun = True
                self._sink.start(head)
            self._sink.data(data)
            while self._is_client_slow:
                self._changed.clear()
                await self._changed.wait()
        if not self.has_begun:
            return self.answer(head, b"")
        self._finish(head.status)
        return self._sink.end(b"")
