"""The description that each engine's module fills in."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from capq.engines.prompt_cache import PromptCache
from capq.engines.sleeping import Sleeping

Fetch = Callable[[str], Awaitable[bytes]]
"""Gets the body at a path of the server. It is empty unless the status is 200."""

Post = Callable[[str, dict[str, Any]], Awaitable[dict[str, Any]]]
"""Posts a JSON object to a path of the server, and gives the one that it answers with."""

UNEXPECTED_ANSWER = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
"""What reading an answer raises when it comes from another engine, or from another version of this one."""


class RouteKind(Enum):
    GENERATION = auto()  # It has a prompt to prefill, and may stream.
    INFERENCE = auto()  # It runs the model in another way, as embeddings do.
    FREE = auto()  # It takes no slot.
    READ_ONLY = auto()  # The same, but only for GET and HEAD.


class Room(NamedTuple):
    """The part of a replica that runs one model."""

    name: str
    slots: int
    context_length: int = 0


@dataclass(frozen=True, slots=True)
class EngineFacts:
    """What a replica tells about itself that seldom changes. A field is zero or empty if it is not told."""

    engine: str = ""
    capacity: int = 0
    ranks: int = 1
    first_rank: int | None = 0  # What a request calls the first of them. With None, no request names one.
    kv_tokens: int = 0  # For each rank.
    context_length: int = 0  # The most tokens that one request may have, with its answer.
    models: dict[str, str] = field(default_factory=dict)  # The entries of /v1/models, as JSON, by id.
    lists_models: bool = False  # If so, it has no model but those, even if they are none.
    listings: dict[str, str] = field(default_factory=dict)  # Its own lists of models, as JSON, by path.
    lacking_routes: tuple[str, ...] = ()  # Those of its engine that its model cannot serve.
    runs_models_apart: bool = False  # Each model has slots of its own, and `capacity` is the most of any.
    rooms: dict[str, Room] = field(default_factory=dict)  # By each name of a model, if it tells them.
    most_loaded: int = 0  # To load one more model, it ends the one that was asked for longest ago.
    unsalted_routes: tuple[str, ...] = ()  # Those on which only other versions keep tenants' caches apart.
    caches_nothing: bool = False
    role: str = ""  # "prefill" or "decode", if it was started for one.
    bootstrap_port: int = 0
    started: str = ""  # An opaque value that changes when the engine restarts.
    refuses_key: bool = False  # It answered 401 or 403 when it was last asked for its models.


class RankLoad(NamedTuple):
    """The figures of `EngineLoad` that show whether one rank works."""

    progress: int | None
    running: int
    waiting: int
    kv_use: float = 0.0


@dataclass(frozen=True, slots=True)
class EngineLoad:
    """What an engine says that it is doing now. A field is None or empty if it is not told."""

    source: str  # The path that told it.
    running: tuple[int, ...] = ()  # Sequences, by rank.
    waiting: tuple[int, ...] = ()  # Those that wait for a slot, for memory or for prefill, by rank.
    deferred: int = 0  # Those that wait for something else, such as an adapter or a KV transfer.
    kv_use: float | None = None  # From 0 to 1, on the fullest rank.
    preemptions: int | None = None
    progress: int | None = None  # A count that changes whenever the engine makes a token.
    ranks: tuple[RankLoad, ...] = ()  # In their order, where it tells the progress of each.
    prompt_tokens: int | None = None  # Those that it has looked up in its cache,
    cached_tokens: int = 0  # those that it found in its KV memory,
    offloaded_tokens: int = 0  # and those that it found elsewhere, such as in host memory.
    is_asleep: bool | None = None
    loaded_models: frozenset[str] | None = None  # Only where models are loaded on demand.

    @property
    def by_rank(self) -> tuple[RankLoad, ...]:
        """The figures of each rank, or else one set for all of them."""
        if len(self.ranks) > 1:
            return self.ranks
        return (RankLoad(self.progress, sum(self.running), sum(self.waiting), self.kv_use or 0.0),)


class SmallRequest(NamedTuple):
    """A request that capq itself sends to an engine. It is a POST if it has a body."""

    path: str
    body: Mapping[str, object] | None = None


class Prefiller(NamedTuple):
    """The prefill replica of one request."""

    host: str
    bootstrap_port: int
    rank: int
    ranks: int


class HandoverStyle(NamedTuple):
    """How an engine computes a prompt on one replica, and the answer on another."""

    routes: Sequence[str]
    is_simultaneous: bool
    """Whether both replicas get the request at once. A decode replica then cannot work alone."""
    prefill_fields: Callable[[str, Prefiller], dict[str, object]]
    """Gives what to set in the request to the prefill replica, by its route. None removes a field."""
    decode_fields: Callable[[dict[str, object], bytes], dict[str, object]]
    """Gives the same for the decode replica, from those fields and the prefill replica's answer."""
    discard_request: SmallRequest | None = None
    """With the decode fields added, it makes a decode replica free the prompt, and do nothing else."""


class ChatStyle(NamedTuple):
    """How an engine turns Messages and Responses into a chat, in the points on which engines differ."""

    between_systems: str = ""  # What it puts between the blocks of a system prompt,
    between_results: str = "\n"  # and between those of a tool's result.
    drops_billing: bool = False  # It leaves out the block that Claude Code sends for billing.
    hoists_system: bool = False  # It moves a later system message into the first.
    loads_tools: bool = True  # It tells the template which tools a search has found, and which were added.
    keeps_empty_result: bool = True  # The tools that a search has found follow a result with no text.
    developer_label: str = ""  # With one, a developer's message becomes a system message that starts so.
    tells_stop: bool = True  # Its chats say which stop string has ended them, as Messages must.
    tool_kinds: Sequence[str] = ("custom", "namespace")  # Those that it shows the model, besides functions.
    is_portable: bool = False  # It is capq's own, which is for any server and drops nothing in silence.


class Continuing(NamedTuple):
    """How an engine goes on with half an answer, and shows the prompt that it would use for that."""

    tokenize: Callable[[Post, dict[str, Any]], Awaitable[object]]
    """Gives the ids of the prompt of a chat or a completion."""
    styles: Sequence[ChatStyle]
    """It has one of these. Which, may depend on the model's template."""
    detokenized_field: str
    """The field of /detokenize's answer that has the text."""
    lasting_fields: Sequence[str] = ()
    """Its own fields that mean the same whether the text so far is output or prompt."""
    completion_tokens: int | None = None
    """The limit of a completion that gives none."""
    penalizes_output: Callable[[Post, dict[str, Any]], Awaitable[bool]] | None = None
    """Finds whether it gives a request a penalty of its own, which text in the prompt would escape."""


async def _tells_nothing(fetch: Fetch) -> EngineFacts:
    raise LookupError


@dataclass(frozen=True, eq=False)
class Engine:
    """One kind of server. The defaults describe a plain HTTP service."""

    # How to recognise it and read it.
    name: str = ""
    owner: str = ""
    """The `owned_by` of its models in /v1/models, by which it is recognised."""
    read_facts: Callable[[Fetch], Awaitable[EngineFacts]] = _tells_nothing
    """Asks the server about itself. Raises one of `UNEXPECTED_ANSWER` if it is not this engine."""
    read_load: Callable[[Fetch], Awaitable[EngineLoad]] | None = None
    """Asks it what it is doing, with one request. Raises in the same way."""
    is_disturbed_by_reads: Callable[[EngineFacts], bool] = lambda _: False
    """Whether `read_load` changes how it behaves. It is then read seldom, and never while it is idle."""
    probe_paths: Sequence[str] = ("/health", "/v1/health/ready", "/v2/health/ready", "/ready", "/v1/models")
    """The first of these that the server has is its probe. A plain service's follow an engine's own."""
    test_requests: Sequence[SmallRequest] = ()
    """They are tried in turn when it seems to have stalled, until it takes one."""
    drains_while_unready: bool = False
    """Whether its probe says 503 to ask for no more requests, while it may go on with those that it has."""
    reviving_path: str = ""
    """If it has found itself unhealthy, its probe says 503 until a GET of this finds that it works."""

    # Its capacity and its cache.
    usual_slots: int = 63
    """How many requests a rank usually runs at once. Learning starts here if the capacity is not told."""
    counts_inputs: bool = False
    """Whether each input of a batch of embeddings takes a slot."""
    caches_outside_kv: bool = False
    """Whether it keeps prompts outside its KV memory, so that `kv_tokens` does not bound its cache."""
    prompt_cache: PromptCache | None = None
    """It is None if no request finds what another has left."""

    # What it takes.
    routes: Mapping[str, RouteKind | str] = field(default_factory=dict)
    """Its own paths. Each has a kind, or names the route of `capq.apis` that it stands for. Clients reach
    no other path of a known engine, since the rest can control it."""
    api_routes: str = ""
    """The routes of `capq.apis` that it has besides those, with spaces between them."""
    background_routes: Sequence[str] = ()
    """Its own routes on which `background: true` makes it go on without its client."""
    canonical_model: Callable[[str], str] = str
    """Gives one spelling for all the names that it takes for the same model."""
    model_fields: Sequence[str] = ()
    """The fields, in upper or lower case, in which it looks for the model if `model` is empty."""
    adapter_field: str = ""
    """A field that names an adapter, which then serves the request whatever `model` says."""
    adapter_headers: Mapping[str, bytes] = field(default_factory=dict)
    """A header that does the same, by route."""
    takes_any_name: bool = False
    """Whether it answers with its own model, whichever one a request names."""
    hides_wrong_model: bool = False
    """Whether it does so, and its answers look the same from every model."""
    unsafe_fields: Sequence[str] = ()
    """Fields that only a router should send it, with dots between the levels of a nested one."""
    unsafe_headers: Sequence[str] = ()
    priority_sign: int = -1
    """It is 1 if a larger `priority` goes first."""
    counts_unasked: bool = False
    """Whether its streams have their counts of tokens without `include_usage`."""
    hides_aborts_on: Sequence[str] = ()
    """The routes on which an aborted stream differs only in that no token that ended it was counted."""
    sends_done: bool = False
    """Whether each whole chat stream ends with `[DONE]`."""

    continuing: Continuing | None = None
    handover: HandoverStyle | None = None
    sleeping: Sleeping | None = None

    # How it fails.
    full_errors: tuple[str, ...] = ()
    """How its error messages start when its queue is full. Their status may say something else."""
    leaving_errors: tuple[str, ...] = ()
    """How its error messages start when it turns a request away because it is shutting down."""
    dying_errors: tuple[str, ...] = ()
    """How its error messages start when the process that runs its model has ended."""
    length_errors: tuple[str, ...] = (
        *("context length", "context window", "context size", "context_length_exceeded"),
        *("prompt is too long", "input is too long", "Input is too long", "maximum number of tokens allowed"),
    )
    """Words in its error messages that say that a request does not fit its context length."""
    crowding_errors: tuple[str, ...] = ()
    """How its error messages start when requests that share a context do not fit in it together."""
    abandons_requests: bool = False
    """Whether it leaves open requests hanging when it stops."""
    closes_after_stream: bool = False
    """Whether it closes a connection after a streamed answer, though it has offered to keep it."""

    @property
    def decodes_alone(self) -> bool:
        """Whether a decode replica can compute a prompt itself."""
        return not (self.handover and self.handover.is_simultaneous)

    def is_leaving(self, status: int, message: str) -> bool:
        """Says whether an error is the engine turning a request away because it is shutting down."""
        return status >= 500 and message.startswith(self.leaving_errors)


def routes_of(**paths: str) -> dict[str, RouteKind | str]:
    """Builds `Engine.routes` from paths with spaces between them, under the lower-case name of their kind."""
    return {path: RouteKind[kind.upper()] for kind, text in paths.items() for path in text.split()}


def model_card(name: str, owner: str) -> dict[str, str]:
    """Builds `EngineFacts.models` for a server that tells its model elsewhere than in /v1/models."""
    card = {"id": name, "object": "model", "created": 0, "owned_by": owner}
    return {name: json.dumps(card)} if name and name.isprintable() else {}
