"""The description that each engine's module fills in."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

Fetch = Callable[[str], Awaitable[bytes]]
"""Gets the body at a path of the server. It is empty unless the status is 200."""

UNEXPECTED_ANSWER = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
"""What reading an answer raises when it comes from another engine, or from another version of this one."""


class RouteKind(Enum):
    GENERATION = auto()  # It has a prompt to prefill, and may stream.
    INFERENCE = auto()  # It runs the model in another way, as embeddings do.
    FREE = auto()  # It takes no slot in the engine, and so needs no capacity token.


@dataclass(frozen=True, slots=True)
class EngineFacts:
    """What a replica tells about itself. A field is zero or empty where it does not tell."""

    engine: str = ""
    capacity: int = 0
    ranks: int = 1
    kv_tokens: int = 0  # For each rank.
    models: dict[str, str] = field(default_factory=dict)  # The entries of /v1/models, as JSON, by id.
    started: str = ""  # An opaque value that changes when the engine restarts.
    refuses_key: bool = False  # It answered 401 or 403 when it was last asked for its models.


async def _tells_nothing(fetch: Fetch) -> EngineFacts:
    raise LookupError


@dataclass(frozen=True)
class Engine:
    """One kind of server. The defaults describe a plain HTTP service."""

    name: str = ""
    owner: str = ""
    """The `owned_by` of its models in /v1/models, by which it is recognised."""
    read_facts: Callable[[Fetch], Awaitable[EngineFacts]] = _tells_nothing
    """Asks the server about itself. Raises one of `UNEXPECTED_ANSWER` if it is not this engine."""
    probe_path: str = "/health"
    routes: Mapping[str, RouteKind] = field(default_factory=dict)
    """Its own paths, besides those of the APIs in `capq.apis`."""
    capacity_setting: str = ""
    """What its operators call the number of requests that it runs at once."""
    caches_outside_kv: bool = False
    """Whether it keeps prompts outside its KV memory, so that `kv_tokens` does not bound its cache."""
    closes_after_stream: bool = False
    """Whether it closes a connection after a streamed answer, though it has offered to keep it."""
