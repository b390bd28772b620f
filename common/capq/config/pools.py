"""The settings of pools and replicas."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from capq.config.discovery import DiscoveryConfig
from capq.config.quantities import MAX_COUNT
from capq.config.sections import Section, Tls
from capq.config.values import (
    Address,
    Count,
    HeaderName,
    HeaderValue,
    HostName,
    HttpUrl,
    ModelName,
    PathPrefix,
    PathPrefixes,
    Proxy,
    ReplicaUrl,
    Seconds,
    Timer,
    UrlPath,
    listed,
)
from capq.net.addresses import http_url

DEFAULT_CAPACITY = 64
DEFAULT_POOL = "default"
MAX_REPLICAS = 10_000  # in a pool
NOT_FOR_PROVIDERS = ("api_key", "tls")  # What is set for all pools is meant for one's own servers.


class ReplicaConfig(Section):
    """One server. A bare URL may stand for the whole entry."""

    url: ReplicaUrl
    """Where it listens. `http://` may be left out, and a final `/v1` is dropped."""
    capacity: Count | None = None
    """The most requests that may be open on it. Default: the pool's."""
    api_key: HeaderValue | None = Field(default=None, repr=False)
    """Sent as a bearer token in place of the client's key. Default: the pool's."""
    headers: dict[HeaderName, HeaderValue] = Field(default={}, repr=False)
    """Set on every request and probe."""
    drained: bool = False
    """Send it no new requests."""
    role: Literal["prefill", "decode", "both"] = "both"
    """A prefill replica only computes prompts, for the others. With `both`, a role that the engine reports
    applies."""
    name: str = ""
    """What `x-capq-replica` and an outside router may call it, besides its URL."""
    zone: Annotated[str, AfterValidator(str.strip)] = ""
    """The replica's zone. Frontends in the same zone prefer it when that costs little."""
    device: Annotated[str, AfterValidator(str.strip), Field(max_length=256)] = ""
    """A name for the GPUs that it shares. Of the replicas that name one device, in any pool, one is awake at
    a time, and capq wakes them as they are needed."""
    advertised_address: Address | None = None
    """A host, or a host and port, to connect to in place of the URL's, unless it has a proxy's URL."""
    tls_name: HostName | None = None
    """The name that its certificate must be for. Default: the host that is connected to."""
    proxy: Proxy | None = Field(default=None, repr=False)
    """A forward proxy, written as the pool's `proxy` is. Default: the pool's."""

    @model_validator(mode="before")
    @classmethod
    def _from_url(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value


class Timeouts(Section):
    """The timers of a request. An error names the one that ran out."""

    queue: Timer = 300
    """Waiting for a slot, over all attempts."""
    connect: Timer = 10
    """Connecting to a replica, with TLS."""
    first_byte: Timer = 3600
    """From the request to the answer's headers, or on inference routes to its first content. For an answer
    that is not streamed, that is all of it."""
    gap: Timer = 600
    """Silence in the middle of an answer."""
    total: Timer | None = None
    """From the first grant to the end of the answer, over all attempts. Default: no limit."""
    tunnel: Timer = 3600
    """Silence in both directions of a WebSocket or a gRPC call. It replaces `first_byte` and `gap` there."""


class Health(Section):
    """How the broker tells that a replica works. A replica in several pools follows the first."""

    path: UrlPath | None = None
    """What to probe; in a gRPC pool, a method. Default: the engine's cheap probe, else `/health` or gRPC's
    standard check. A replica that has no such default route counts as healthy."""
    interval: Timer = 2
    """The time between probes."""
    interval_changing: Timer | None = None
    """The time between probes while the last one disagreed with the replica's state. Default: `interval`."""
    interval_down: Timer | None = None
    """The time between probes of a replica that is down. Default: `interval`."""
    timeout: Timer = 5
    """How long one probe may take."""
    rise: Count = 2
    """Good probes in a row that bring a replica back. One is enough for a replica that was never up."""
    fall: Count = 3
    """Failed probes in a row that take it out."""
    eject_after: Count = 5
    """Failed requests in a row that eject it."""
    eject_for: Timer = 5
    """The time from its ejection to a trial request. Doubles with each failed trial, up to 16 times."""
    slow_start: Seconds = 10
    """A replica that joins or returns to a busy pool ramps up to its capacity over this time."""
    models_interval: Timer = 10
    """The time between reads of a replica's model list and capacity."""


class PoolSettings(Section):
    """What a pool may set for itself, or take from `defaults`."""

    capacity: Count | None = None
    """The capacity of each replica that has none of its own. Default: what the engine tells, else what capq
    finds it to run at once; for a plain service, 64."""
    api_key: HeaderValue | None = Field(default=None, repr=False)
    """The key for each replica that has none of its own."""
    placement: Literal["cache-aware", "least-loaded", "round-robin"] = "cache-aware"
    """How replicas are chosen."""
    max_waiting: Annotated[int, Field(ge=0, le=MAX_COUNT)] = 10_000
    """The most requests that may wait in the queue."""
    retries: Annotated[int, Field(ge=0, le=100)] = 3
    """How many other replicas a request may try, over all its targets. The first target's pool decides."""
    retry_budget: Annotated[float, Field(ge=0, le=100)] = 0.2
    """Retries that each request earns its tenant on one worker, up to a reserve of 100. A failed connect is
    free."""
    retry_on: Annotated[tuple[Literal["unreachable", "refused", "died"], ...], BeforeValidator(listed)] = (
        "unreachable",
        "refused",
        "died",
    )
    """What is retried: a failed connect; a 429, 503 or overload event; a connection lost before an answer."""
    when_down: Literal["refuse", "wait"] = "refuse"
    """While no replica is up for a request: answer 503 at once, or queue it."""
    affinity: Literal["prompt", "client-address"] = "prompt"
    """What brings a request back to a replica: its prompt and session id, or the client's address."""
    named_replicas: bool = False
    """Let a request choose its replica with the header `x-capq-replica`, by URL or by name."""
    proxy: Proxy | None = Field(default=None, repr=False)
    """The URL of an HTTP forward proxy, or `environment` for `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY`."""
    free_paths: PathPrefixes = ()
    """Path prefixes that are forwarded at once, without a slot."""
    allow_paths: PathPrefixes = ()
    """The path prefixes that are forwarded besides inference and read-only routes, where the replicas are a
    known engine, or where capq checks keys or adds one."""
    trust_clients: bool = False
    """Forward what only a router or an operator should send an engine: fields such as `kv_transfer_params`,
    and, where capq neither checks nor adds keys, control routes."""
    resume: bool = True
    """Continue a stream on another replica when its own fails, where that gives a right answer."""
    stream_keep_alive: Timer | None = None
    """A streamed request that has waited so long is sent status 200, and then an SSE comment at this
    interval. A later refusal can then only be an error event. Default: off."""
    priority_ageing: Timer = 10
    """A waiting request counts as one class higher for each such time that it has waited."""
    target_use: Annotated[float, Field(ge=0.01, le=1)] = 0.8
    """The part of its slots that the pool should use, for the metric of wanted replicas."""
    tls: Tls = Tls()
    timeouts: Timeouts = Timeouts()
    health: Health = Health()


class OutsideRouterConfig(Section):
    """A service that picks each request's replica."""

    url: HttpUrl
    """It gets `POST /internal/route` with the client's headers."""
    send_body: bool = False
    """Send it the request's body too."""
    timeout: Timer = 5
    """How long to wait for its answer."""


class PoolConfig(PoolSettings):
    """Replicas that can serve the same requests, with one queue."""

    protocol: Literal["http", "grpc", "none"] = "http"
    """How frontends call its replicas. With `none`, only clients take slots, and nothing is probed."""
    replicas: Annotated[
        tuple[ReplicaConfig, ...], BeforeValidator(listed), Field(max_length=MAX_REPLICAS)
    ] = ()
    """URLs, or entries with their own settings."""
    discovery: DiscoveryConfig | None = None
    route_prefix: PathPrefix = "/"
    """The pool serves the paths under this one. The longest prefix wins, and the path is forwarded whole."""
    provider: bool = False
    """It is a hosted API. It gets no probe, none of a client's credentials, and no field of an engine. A
    tenant may use it only if its `pools` names it. It takes no `api_key` or `tls` from `defaults`."""
    models: Annotated[tuple[ModelName, ...], BeforeValidator(listed)] = ()
    """What it serves, also while it has no replica. Default: what its replicas list."""
    aliases: dict[str, str] = {}
    """Other names for models, as `alias: model`. Only the name in the request is rewritten."""
    drained: bool = False
    """Send its replicas no new requests."""
    application: str | None = None
    """In a gRPC pool, the `application` metadata that chooses it. Default: the pool's name."""
    fallback: HttpUrl | None = None
    """A server that takes each request for which no replica is up, or none has the model. It takes no slot,
    but tenants pay. It gets the client's key if there are no tenants, and never the pool's."""
    outside_router: OutsideRouterConfig | None = None
    managed_by: str = ""
    """A label that `GetStatus` shows, by which a program that adds pools knows its own."""

    is_discovering: ClassVar[bool] = False

    @field_validator("replicas")
    @classmethod
    def _urls_are_http(cls, replicas: tuple[ReplicaConfig, ...], info: ValidationInfo) -> object:
        for replica in replicas if info.data.get("protocol") != "none" else ():
            http_url(replica.url)
        return replicas

    @model_validator(mode="after")
    def _provider_is_plain(self) -> Self:
        if self.provider and (self.protocol != "http" or self.fallback or self.outside_router):
            raise ValueError("a provider speaks HTTP, and has no `fallback` or `outside_router`")
        return self

    @model_validator(mode="after")
    def _sleepers_are_engines(self) -> Self:
        for replica in self.replicas:
            if replica.device and (self.provider or self.protocol != "http" or replica.role != "both"):
                cause = "that is for HTTP engines of your own, with no `role`"
                raise ValueError(f"{replica.url} cannot have a `device`: {cause}")
        return self


class DiscoveringPoolConfig(PoolConfig):
    """A pool whose discovery has yet to answer: requests wait, and frontends keep the replicas they know."""

    is_discovering: ClassVar[bool] = True
