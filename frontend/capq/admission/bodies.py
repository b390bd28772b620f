"""A request's body while it is in memory, within a budget for the whole worker."""

from __future__ import annotations

from capq.apis.endpoints import Endpoint
from capq.apis.errors import over_limit
from capq.apis.http import Request
from capq.config.frontend import Limits

# This much of a body that is not JSON is enough to find a form's model, and to replay a small request.
OTHER_BUFFER_BYTES = 1 << 20


class BodyBudget:
    """Counts the bytes of all the bodies that a worker holds."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.held_bytes = 0


class RequestBody:
    def __init__(self, budget: BodyBudget, length: int | None, *, is_duplex: bool = False) -> None:
        """`is_duplex` is for a WebSocket or a gRPC call, whose client sends for as long as it lasts."""
        self.length = length
        self.chunks: list[bytes] = []
        self.held_bytes = 0
        self.is_complete = False  # Its end has come.
        self.is_whole = True  # All that has come is still here, so it can be sent again.
        self._budget = budget
        self._is_duplex = is_duplex
        self._received_bytes = 0

    def has_enough_to_route(self, request: Request, endpoint: Endpoint) -> bool:
        if self.is_complete or self._is_duplex:
            return True
        wanted = self._budget.limits.buffered_body_size
        if not endpoint.kind and b"json" not in (kind := request.fields.get(b"content-type", b"")):
            is_open_ended = request.length is None and not kind.startswith(b"multipart/")
            wanted = 0 if is_open_ended else min(OTHER_BUFFER_BYTES, wanted)
        return self.held_bytes >= wanted

    def add(self, data: bytes, end: bool) -> None:
        """Holds the next bytes. Raises HttpError if they, or the declared length, are past a limit."""
        budget, limits, size = self._budget, self._budget.limits, len(data)
        self._received_bytes += size
        if max(self._received_bytes, self.length or 0) > limits.body_size and not self._is_duplex:
            raise over_limit(413, "body_size", "the request's body is too large", limits.body_size)
        if size and budget.held_bytes + size > limits.waiting_bodies_size:
            cause = "too many request bodies are waiting"
            raise over_limit(503, "waiting_bodies_size", cause, limits.waiting_bodies_size)
        budget.held_bytes += size
        self.held_bytes += size
        self.chunks.append(data)
        self.is_complete = end

    def peek(self) -> bytes:
        """Joins the chunks into one, and returns it."""
        data = b"".join(self.chunks)
        self.chunks = [data]
        return data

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
