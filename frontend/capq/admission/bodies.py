"""A request's body while it is in memory, within a budget for the whole worker."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Final

from capq.apis.endpoints import Endpoint
from capq.apis.errors import HttpError, over_limit
from capq.apis.http import Request
from capq.config.frontend import Limits

# This much of a body that is not JSON is enough to find a form's model, and to replay a small request.
OTHER_BUFFER_BYTES: Final = 1 << 20
# Parsing more bytes, or more JSON values, on the event loop would stall other streams.
LARGE_BODY_BYTES: Final = 2 << 20
MANY_VALUES: Final = 50_000

Owner = tuple[int, str]
"""A request's priority and its tenant."""


class BodyBudget:
    """Counts the bytes of all the bodies that a worker holds, and sheds bodies as a queue sheds waiters."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.held_bytes = 0
        self.bodies: dict[RequestBody, None] = {}  # Those that hold bytes, the oldest first.

    def lacks_room(self, size: int) -> bool:
        return self.held_bytes + size > self.limits.waiting_bodies_size

    def make_room(self, asker: RequestBody, size: int) -> None:
        """Sheds other bodies until `size` more bytes of this one fit. Raises HttpError if it must go itself.

        Spare bodies go first, and then the newest of the lowest priority and the tenant that holds most.
        """
        held = Counter({asker.owner: size})
        bodies_of: defaultdict[Owner, list[RequestBody]] = defaultdict(list)
        for body in list(self.bodies):
            if body.is_spare and body is not asker and self.lacks_room(size):
                body.shed()
            elif body.held_bytes:
                held[body.owner] += body.held_bytes
                bodies_of[body.owner].append(body)
        while self.lacks_room(size):
            owner = min(held, key=lambda each: (each[0], -held[each]))
            if owner == asker.owner:
                raise _no_room(self.limits)
            victim = bodies_of[owner].pop()
            held -= Counter({owner: victim.held_bytes})
            victim.shed()


class RequestBody:
    """The chunks of one request's body that have not been dropped."""

    def __init__(
        self,
        budget: BodyBudget,
        length: int | None,
        on_shed: Callable[[HttpError], None],
        *,
        is_duplex: bool = False,
    ) -> None:
        """`is_duplex` is for a WebSocket or a gRPC call, whose client sends for as long as it lasts."""
        self.length = length
        self.owner: Owner = 0, ""
        self.chunks: list[bytes] = []
        self.held_bytes = self.received_bytes = 0
        self.is_complete = False  # Its end has come.
        self.is_whole = True  # All that has come is still here, so it can be sent again.
        self.is_spare = False  # It has been sent, and is kept only in case it must be sent again.
        self.is_duplex = is_duplex
        self._budget = budget
        self._kept_bytes = 0
        self._on_shed: Callable[[HttpError], None] | None = on_shed

    def has_enough_to_route(self, request: Request, endpoint: Endpoint) -> bool:
        """Says whether it can be routed before its end has come."""
        if self.is_duplex:
            return True
        wanted = self._budget.limits.buffered_body_size
        if not endpoint.kind and b"json" not in (kind := request.fields.get(b"content-type", b"")):
            is_open_ended = request.length is None and not kind.startswith(b"multipart/")
            wanted = 0 if is_open_ended else min(OTHER_BUFFER_BYTES, wanted)
        return self.held_bytes >= wanted

    def add(self, data: bytes, end: bool) -> None:
        """Holds the next bytes. Raises HttpError if they, or the declared length, are past a limit."""
        budget, limits, size = self._budget, self._budget.limits, len(data)
        self.received_bytes += size
        if max(self.received_bytes, self.length or 0) > limits.body_size and not self.is_duplex:
            raise over_limit(413, "body_size", "the request's body is too large", limits.body_size)
        if size and budget.lacks_room(size):
            budget.make_room(self, size)
        budget.bodies[self] = None
        budget.held_bytes += size
        self.held_bytes += size
        self.chunks.append(data)
        self.is_complete = end

    def keep(self, size: int) -> bool:
        """Counts `size` bytes that are of use only with this body. Says whether it is whole, and they fit."""
        growth, budget = size - self._kept_bytes, self._budget
        if not self.is_whole or budget.held_bytes + growth > budget.limits.waiting_bodies_size:
            return False
        budget.held_bytes, self._kept_bytes = budget.held_bytes + growth, size
        return True

    def peek(self) -> bytes:
        """Joins the chunks into one, and returns it."""
        data = b"".join(self.chunks)
        self.chunks = [data]
        return data

    def is_small(self) -> bool:
        """Says whether it may be parsed on the event loop."""
        if self.held_bytes < 2 * MANY_VALUES:
            return True
        return self.held_bytes < LARGE_BODY_BYTES and sum(map(self.peek().count, b",[{")) < MANY_VALUES

    def beside(self, data: bytes) -> RequestBody:
        """Holds another version of it, which its owner must close. Raises HttpError."""
        assert self._on_shed
        other = RequestBody(self._budget, len(data), self._on_shed)
        other.owner = self.owner
        other.add(data, True)
        return other

    def make_room_for(self, size: int) -> None:
        """Counts a changed copy of `size` bytes beside it. Raises HttpError."""
        if self._budget.lacks_room(size - self._kept_bytes):
            self._budget.make_room(self, size - self._kept_bytes)
        self.keep(size)

    def take(self) -> bytes:
        data = b"".join(self.chunks)
        self.drop()
        return data

    def drop(self) -> None:
        self._budget.held_bytes -= self.held_bytes + self._kept_bytes
        self._kept_bytes = 0
        self._budget.bodies.pop(self, None)
        self.chunks, self.held_bytes, self.is_whole = [], 0, False

    def close(self) -> None:
        self.drop()
        self._on_shed = None  # It leads back here, and the cycle would wait for the garbage collector.

    def shed(self) -> None:
        self.drop()
        if self._on_shed and not self.is_spare:
            self._on_shed(_no_room(self._budget.limits))


def _no_room(limits: Limits) -> HttpError:
    return over_limit(
        503, "waiting_bodies_size", "too many request bodies are waiting", limits.waiting_bodies_size
    )
