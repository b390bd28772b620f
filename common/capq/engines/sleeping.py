"""The description of how an engine leaves a device to another, and comes back."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple

Get = Callable[[str], Awaitable[bytes]]
"""Gets the body at a path of the server. Raises BadStatus unless the status is 200."""

Order = tuple[str, Mapping[str, object]]
"""The path and the body of a POST that changes an engine."""

UNKNOWN_KIND = "capq cannot put this kind of server to sleep"


class Sleepless(Exception):
    """A server cannot be put to sleep, or not without harm. The text says what it lacks."""


class BadStatus(Exception):
    """A server has answered with an error. The text leaves its body out, since that may repeat a key."""

    def __init__(self, method: str, path: str, status: int, body: bytes) -> None:
        hint = "; its `api_key` must be the key of its control routes" if status == 401 else ""
        super().__init__(f"{method} {path.partition('?')[0]} answered {status}{hint}")
        self.status = status
        self.body = body


async def _never(get: Get) -> bool:
    return False


async def _passes(get: Get) -> None:
    pass


class Sleeping(NamedTuple):
    """How an engine sleeps and wakes. Its functions only ask, and change nothing."""

    is_asleep: Callable[[Get], Awaitable[bool | None]]
    """Answers quickly, with None if the engine does not tell. Raises Sleepless."""
    sleep_orders: Callable[[Get], Awaitable[Sequence[Order]]]
    """Lists what puts it to sleep. That must do no harm to one that sleeps already."""
    wake_order: Order | None = None
    """With None, its next request wakes it."""
    check_flags: Callable[[Get], Awaitable[None]] = _passes
    """Raises Sleepless for what takes too long to find out in `is_asleep`."""
    is_busy: Callable[[Get], Awaitable[bool]] = _never
    """Finds whether it has requests that its sleep would harm."""
    busy_error: bytes = b""
    """Words in the error with which it refuses to sleep for now."""
    generating_probes: Sequence[str] = ()
    """The probes that run its model, which a sleeper must not get."""
