"""A request's body while it is in memory, within a budget for the whole worker."""

from __future__ import annotations

import math

from capq.config.frontend import Limits
from capq.frontend.endpoints import Api, Endpoint
from capq.frontend.errors import over_limit
from capq.frontend.http import Request

# Enough of any other body to find a form's model, and to replay a small request.
OTHER_BUFFER_BYTES = 1 << 20


class BodyBudget:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.held_bytes = 0


class Upload:
    __slots__ = (
        "_budget",
        "_most_bytes",
        "_received",
        "buffer_bytes",
        "chunks",
        "held_bytes",
        "is_complete",
        "is_whole",
        "length",
    )

    def __init__(self, budget: BodyBudget, request: Request, endpoint: Endpoint) -> None:
        self.held_bytes = 0
        self.length = request.length
        self.is_complete = False  # its end has come
        self.is_whole = True  # all that has come is still here, so it can be sent again
        self._budget = budget
        self.chunks: list[bytes] = []
        self._received = 0
        is_duplex = request.is_websocket or endpoint.api is Api.GRPC  # no body, but a conversation
        self._most_bytes = math.inf if is_duplex else budget.limits.body_size
        # How much to wait for before the request is routed.
        self.buffer_bytes = budget.limits.buffered_body_size
        if is_duplex:
            self.buffer_bytes = 0
        elif not endpoint.route and b"json" not in (kind := request.fields.get(b"content-type", b"")):
            is_open_ended = request.length is None and not kind.startswith(b"multipart/")
            self.buffer_bytes = 0 if is_open_ended else min(OTHER_BUFFER_BYTES, self.buffer_bytes)

    def check_length(self, length: int) -> None:
        if length > self._most_bytes:
            raise over_limit(413, "body_size", "the request's body is too large", int(self._most_bytes))

    def add(self, data: bytes, end: bool) -> None:
        """Raises HttpError past a limit."""
        budget, size = self._budget, len(data)
        self._received += size
        if self._received > self._most_bytes:
            self.check_length(self._received)
        if size and budget.held_bytes + size > (most := budget.limits.waiting_bodies_size):
            raise over_limit(503, "waiting_bodies_size", "too many request bodies are waiting", most)
        budget.held_bytes += size
        self.held_bytes += size
        self.chunks.append(data)
        self.is_complete = end

    def peek(self) -> bytes:
        if len(self.chunks) != 1:
            self.chunks = [b"".join(self.chunks)]
        return self.chunks[0]

    def rewrite(self, chunk_count: int, data: bytes) -> None:
        """Replaces the first chunks."""
        growth = len(data) - sum(map(len, self.chunks[:chunk_count]))
        self._budget.held_bytes += growth
        self.held_bytes += growth
        self.chunks[:chunk_count] = [data]
        self.length = self.length and self.length + growth

    def take(self) -> bytes:
        data = b"".join(self.chunks)
        self.drop()
        return data

    def drop(self) -> None:
        self._budget.held_bytes -= self.held_bytes
        self.chunks, self.held_bytes, self.is_whole = [], 0, False
