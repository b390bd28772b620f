"""A request's body while it is in memory, within a budget for the whole worker."""

from __future__ import annotations

from msgspec import Struct

from capq.config.frontend import Limits
from capq.frontend.endpoints import Endpoint
from capq.frontend.errors import over_limit
from capq.frontend.http import Request
from capq.protocol.structs import often_assigned

# Enough of any other body to find a form's model, and to replay a small request.
OTHER_BUFFER_BYTES = 1 << 20


class BodyBudget:
    def __init__(self, limits: Limits) -> None:
        self.held_bytes = 0
        self.set_limits(limits)

    def set_limits(self, limits: Limits) -> None:
        self.most_held_bytes, self.most_body_bytes = limits.waiting_bodies_size, limits.body_size
        self.buffer_bytes = limits.buffered_body_size


@often_assigned
class Upload(Struct, gc=False):
    budget: BodyBudget
    length: int | None
    is_duplex: bool = False  # no body, but a conversation
    chunks: list[bytes] = []
    held_bytes: int = 0
    received_bytes: int = 0
    is_complete: bool = False  # its end has come
    is_whole: bool = True  # all that has come is still here, so it can be sent again

    def has_enough_to_route(self, request: Request, endpoint: Endpoint) -> bool:
        """Of a body whose end is still to come."""
        wanted = 0 if self.is_duplex else self.budget.buffer_bytes
        if not endpoint.route and b"json" not in (kind := request.fields.get(b"content-type", b"")):
            is_open_ended = request.length is None and not kind.startswith(b"multipart/")
            wanted = 0 if is_open_ended else min(OTHER_BUFFER_BYTES, wanted)
        return self.held_bytes >= wanted

    def check_length(self, length: int) -> None:
        if length > (most := self.budget.most_body_bytes) and not self.is_duplex:
            raise over_limit(413, "body_size", "the request's body is too large", most)

    def add(self, data: bytes, end: bool) -> None:
        """Raises HttpError past a limit."""
        budget, size = self.budget, len(data)
        self.received_bytes += size
        if self.received_bytes > budget.most_body_bytes:
            self.check_length(self.received_bytes)
        if (all_held_bytes := budget.held_bytes + size) > budget.most_held_bytes and size:
            cause = "too many request bodies are waiting"
            raise over_limit(503, "waiting_bodies_size", cause, budget.most_held_bytes)
        budget.held_bytes, self.is_complete = all_held_bytes, end
        self.held_bytes += size
        self.chunks.append(data)

    def peek(self) -> bytes:
        data = b"".join(self.chunks)
        self.chunks = [data]
        return data

    def rewrite(self, chunk_count: int, data: bytes) -> None:
        """Replaces the first chunks."""
        growth = len(data) - sum(map(len, self.chunks[:chunk_count]))
        self.budget.held_bytes += growth
        self.held_bytes += growth
        self.chunks[:chunk_count] = [data]
        self.length = self.length and self.length + growth

    def take(self) -> bytes:
        data = b"".join(self.chunks)
        self.drop()
        return data

    def drop(self) -> None:
        self.budget.held_bytes -= self.held_bytes
        self.chunks, self.held_bytes, self.is_whole = [], 0, False
