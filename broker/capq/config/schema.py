"""Every setting, with its default. The docstrings become docs/configuration.md."""

from __future__ import annotations

from difflib import get_close_matches
from hashlib import sha256
from ipaddress import ip_network
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    IPvAnyNetwork,
    ValidationInfo,
    field_validator,
    model_validator,
)

from capq.config.values import (
    Address,
    BrokerAddresses,
    Count,
    File,
    HeaderName,
    HeaderValue,
    HttpUrl,
    Key,
    KeyHash,
    Path,
    PathPrefix,
    PathPrefixes,
    Port,
    Proxy,
    ReplicaUrl,
    Seconds,
    Size,
    Timer,
    listed,
)
from capq.protocol.addresses import BROKER_PORT, FRONTEND_PORT, http_url
from capq.protocol.tls import TlsFiles

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
DEFAULT_CAPACITY = 64
DEFAULT_POOL = "default"


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, coerce_numbers_to_str=True
    )


class Tls(Section):
    """Paths of PEM files. Each process that needs one reads it on its own host."""

    ca: File = ""
    """The authority that the other side's certificate must come from."""
    cert: File = ""
    """Our own certificate, with its chain."""
    key: File = ""
    """Its private key, if that is not in `cert`."""

    @property
    def files(self) -> TlsFiles:
        return TlsFiles(self.ca, self.cert, self.key)

    @model_validator(mode="after")
    def _key_has_cert(self) -> Self:
        if self.key and not self.cert:
            raise ValueError("`key` needs `cert`")
        return self


class ServerTls(Tls):
    ca: File = ""
    """Require client certificates from this authority."""

    @model_validator(mode="after")
    def _ca_has_cert(self) -> Self:
        if self.ca and not self.cert:
            raise ValueError("`ca` needs `cert`, since a server has to show a certificate of its own")
        return self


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
    name: str = ""
    """What `x-capq-replica` and an outside router may call it, besides its URL."""
    advertised_address: Address | None = None
    """A host, or a host and port, to connect to in place of the URL's, unless it has a proxy's URL."""
    proxy: Proxy | None = Field(default=None, repr=False)
    """As for the pool. Default: the pool's."""

    @model_validator(mode="before")
    @classmethod
    def _from_url(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value


class Timeouts(Section):
    """The timers of a request. An error names the one that ran out."""

    queue: Timer = 300
    """Waiting for a capacity token, over all attempts."""
    connect: Timer = 10
    """Connecting to a replica, with TLS."""
    first_byte: Timer = 3600
    """From the request to the first byte of the answer's body: all of an answer that is not streamed."""
    gap: Timer = 600
    """Silence in the middle of an answer."""
    total: Timer | None = None
    """From the grant to the end of the answer. Default: no limit."""
    tunnel: Timer = 3600
    """Silence in both directions of a WebSocket or a gRPC call. It replaces `first_byte` and `gap` there."""


class Health(Section):
    """How the broker tells that a replica works. A replica in several pools follows the first."""

    path: Path | None = None
    """What to probe; in a gRPC pool, a method. Default: the engine's cheap probe, else `/health` or gRPC's
    standard check, where a replica that lacks it passes."""
    interval: Timer = 2
    """Between probes."""
    interval_changing: Timer | None = None
    """Between probes while the last disagreed with the replica's state. Default: `interval`."""
    interval_down: Timer | None = None
    """Between probes of a replica that is down. Default: `interval`."""
    timeout: Timer = 5
    """For one probe."""
    rise: Count = 2
    """Good probes in a row that bring a replica back. One is enough for a replica that was never up."""
    fall: Count = 3
    """Failed probes in a row that take it out."""
    eject_after: Count = 5
    """Failed requests in a row that eject it."""
    eject_for: Timer = 5
    """Until its trial request. Doubles with each failed trial, up to 16 times."""
    slow_start: Seconds = 10
    """A replica that joins or returns to a busy pool ramps up to its capacity over this time."""
    models_interval: Timer = 10
    """Between reads of its model list and capacity."""


class PoolSettings(Section):
    """What a pool may set for itself, or take from `defaults`."""

    capacity: Count | None = None
    """For each replica that has none of its own. Default: what the engine tells, else 64."""
    api_key: HeaderValue | None = Field(default=None, repr=False)
    """For each replica that has none of its own."""
    placement: Literal["cache-aware", "least-loaded", "round-robin"] = "cache-aware"
    """How replicas are chosen."""
    max_waiting: Annotated[int, Field(ge=0, le=10_000_000)] = 10_000
    """The longest that the queue may be."""
    retries: Annotated[int, Field(ge=0, le=100)] = 3
    """How many other replicas a request may try."""
    retry_budget: Annotated[float, Field(ge=0, le=100)] = 0.2
    """Retries that a worker earns with each request, up to a reserve of 100. A failed connect is free."""
    retry_on: Annotated[tuple[Literal["unreachable", "refused", "died"], ...], BeforeValidator(listed)] = (
        "unreachable",
        "refused",
        "died",
    )
    """A failed connect; a 429, 503 or overload event; a connection that died before the answer."""
    when_down: Literal["refuse", "wait"] = "refuse"
    """While no replica is up for a request: answer 503 at once, or queue it."""
    affinity: Literal["prompt", "client-address"] = "prompt"
    """What brings a request back to a replica: its prompt and session id, or the client's address."""
    named_replicas: bool = False
    """Let a request choose its replica with the header `x-capq-replica`, by URL or by name."""
    proxy: Proxy | None = Field(default=None, repr=False)
    """The URL of an HTTP forward proxy, or `environment` for `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY`."""
    free_paths: PathPrefixes = ()
    """Path prefixes that are forwarded at once, without a token."""
    allow_paths: PathPrefixes = ()
    """Where capq checks keys or adds one, the path prefixes that are forwarded besides inference routes."""
    priority_ageing: Timer = 10
    """A waiter counts as one class higher for each such time that it has waited."""
    tls: Tls = Tls()
    timeouts: Timeouts = Timeouts()
    health: Health = Health()


class OutsideRouter(Section):
    """A service that picks each request's replica."""

    url: HttpUrl
    """It gets `POST /internal/route` with the client's headers."""
    send_body: bool = False
    """Send it the request's body too."""
    timeout: Timer = 5
    """For its answer."""


class PoolConfig(PoolSettings):
    """Replicas that can serve the same requests, with one queue."""

    protocol: Literal["http", "grpc", "none"] = "http"
    """How frontends call its replicas. With `none`, only clients take tokens, and nothing is probed."""
    replicas: Annotated[tuple[ReplicaConfig, ...], BeforeValidator(listed), Field(max_length=10_000)] = ()
    """URLs, or entries with their own settings."""
    route_prefix: PathPrefix = "/"
    """The pool serves the paths under this one. The longest prefix wins, and the path is forwarded whole."""
    aliases: dict[str, str] = {}
    """Other names for models, as `alias: model`. Only the body's `model` value is rewritten."""
    drained: bool = False
    """Send its replicas no new requests."""
    application: str | None = None
    """In a gRPC pool, the `application` metadata that chooses it. Default: the pool's name."""
    fallback: HttpUrl | None = None
    """A server that takes the pool's requests, without tokens, while no replica is up."""
    outside_router: OutsideRouter | None = None
    managed_by: str = ""
    """A label that `GetStatus` shows, by which a program that adds pools knows its own."""

    @field_validator("replicas")
    @classmethod
    def _can_be_called(cls, replicas: tuple[ReplicaConfig, ...], info: ValidationInfo) -> object:
        for replica in replicas if info.data.get("protocol") != "none" else ():
            http_url(replica.url)
        return replicas


Priority = Literal["low", "normal", "high"]
Rate = Annotated[int, Field(ge=1, le=10**15)]


class TenantConfig(Section):
    """A team or an application. Its limits hold over all frontends."""

    keys: Annotated[tuple[Key, ...], BeforeValidator(listed)] = Field(default=(), repr=False)
    """Its API keys. List the old and the new one while you rotate."""
    key_hashes: Annotated[tuple[KeyHash, ...], BeforeValidator(listed)] = ()
    """The same as SHA-256 in hex, so that the file holds no secret."""
    pools: Annotated[tuple[str, ...], BeforeValidator(listed)] = ()
    """The pools that it may use. Default: all."""
    weight: Annotated[float, Field(ge=0.001, le=1_000_000)] = 1
    """Its share of a pool's work while others want more too."""
    requests_per_minute: Rate | None = None
    """Default: no limit."""
    request_burst: Rate | None = None
    """The size of that bucket. Default: a minute's worth."""
    tokens_per_minute: Rate | None = None
    """LLM tokens, of prompts and answers. Default: no limit."""
    token_burst: Rate | None = None
    """The size of that bucket. Default: a minute's worth."""
    max_concurrent: Count | None = None
    """Requests that it may have waiting or running. Default: no limit."""
    priority: Priority = "normal"
    """For a request without `x-capq-priority`."""
    max_priority: Priority | None = None
    """The highest that a request may ask for. Default: `priority`."""
    cache_salt: str | None = Field(default=None, repr=False)
    """Any text. Placement then matches its prompts only with those of tenants that have the same salt."""

    @property
    def all_key_hashes(self) -> tuple[str, ...]:
        return (*(sha256(key.encode()).hexdigest() for key in self.keys), *self.key_hashes)

    @model_validator(mode="after")
    def _bursts_have_rates(self) -> Self:
        if (self.request_burst and not self.requests_per_minute) or (
            self.token_burst and not self.tokens_per_minute
        ):
            raise ValueError("a burst needs its rate: `requests_per_minute` or `tokens_per_minute`")
        return self


class SessionTimers(Section):
    """The timers of docs/guarantees.md. Frontends learn them from the broker."""

    beat: Timer = 0.5
    """Between heartbeats."""
    timeout: Timer = 3
    """T: how long a frontend is covered after it sent a beat that was answered."""
    margin: Timer = 1
    """How much longer than T the broker waits before it frees a silent frontend's tokens."""

    @model_validator(mode="after")
    def _beats_fit(self) -> Self:
        if self.timeout < 2 * self.beat:
            raise ValueError("`timeout` must be at least twice `beat`")
        return self


class BrokerConfig(Section):
    """For `capq broker`, and the broker inside `capq serve`."""

    host: str | None = None
    """The address for gRPC. Default: 127.0.0.1. Under `serve`, setting it lets other frontends join."""
    port: Port = BROKER_PORT
    """The port for gRPC."""
    admin_host: str = "127.0.0.1"
    """The address for the broker's metrics. Beyond loopback, scrapers must send one of the tokens."""
    admin_port: Port | None = None
    """The port for the broker's metrics. Default: 7772 if it is free."""
    token: HeaderValue | None = Field(default=None, repr=False)
    """A secret that every caller must send. Frontends and the CLI read it from this key too."""
    read_token: HeaderValue | None = Field(default=None, repr=False)
    """A second secret, for callers that may only inspect."""
    tls: ServerTls = ServerTls()
    read_only_names: Annotated[tuple[str, ...], BeforeValidator(listed)] = ()
    """Client certificates with one of these names may only inspect."""
    insecure: bool = False
    """Listen beyond loopback with neither a token nor client certificates."""
    index_memory: Size = 256 * MIB
    """For what the broker remembers of prompts, conversations and stored responses."""
    record_trace: str | None = None
    """A file to append a trace to, for `capq simulate`. It holds times, lengths and hashes, never text."""
    session: SessionTimers = SessionTimers()

    @property
    def checks_callers(self) -> bool:
        return bool(self.token or self.tls.ca)

    @model_validator(mode="after")
    def _readers_are_told_apart(self) -> Self:
        if self.read_token and (not self.checks_callers or self.read_token == self.token):
            raise ValueError("`read_token` needs a different `token`, or callers could simply leave it out")
        if self.read_only_names and not self.tls.ca:
            raise ValueError("`read_only_names` needs `tls.ca`")
        return self


class Limits(Section):
    """What one frontend worker accepts."""

    head_size: Size = 64 * KIB
    """A request's line and headers. Past it: 431."""
    body_size: Size = GIB
    """A request's body. Past it: 413."""
    buffered_body_size: Size = 32 * MIB
    """A larger body streams through, with no affinity and no retry once it has begun."""
    waiting_bodies_size: Size = GIB
    """All bodies held in memory. Past it: 503."""
    connections: Count = 50_000
    """Open client connections. Past it: 503."""
    streams: Count = 1000
    """Open streams on one HTTP/2 connection. Past it: REFUSED_STREAM."""
    stream_window: Annotated[Size, Field(ge=64 * KIB, le=GIB)] = MIB
    """How much of its body an HTTP/2 stream may send ahead."""
    reset_burst: Count = 5000
    """Streams that one HTTP/2 connection may reset at once. Past it: GOAWAY."""
    resets_per_second: Count = 500
    """How fast that allowance refills."""


class ClientTimeouts(Section):
    """How long a frontend waits for its clients."""

    head: Timer = 30
    """For a request's line and headers."""
    body: Timer = 60
    """Silence in the middle of an upload."""
    write: Timer = 60
    """For a client that has stopped reading."""
    keep_alive: Timer = 620
    """For the next request on an idle connection. Longer than SDKs and load balancers keep one."""


class FrontendConfig(Section):
    """For `capq frontend` and `capq serve`."""

    host: str = "127.0.0.1"
    """The address for HTTP."""
    port: Port = FRONTEND_PORT
    """The port for HTTP/1.1 and HTTP/2."""
    grpc_port: Port | None = None
    """A second port, for setups that keep gRPC apart. Both serve everything."""
    root_path: PathPrefix = "/"
    """A prefix before all routes. Routing ignores it, and the path is forwarded whole."""
    run_dir: str | None = None
    """A private folder for this frontend. `capq node` and `--take-over` find it there."""
    workers: Annotated[int, Field(ge=1, le=256)] = 1
    """Processes that share the port."""
    broker: BrokerAddresses = f"127.0.0.1:{BROKER_PORT}"
    """`HOST:PORT` of the broker. Several, with commas between them, are tried in turn."""
    on_broker_loss: Literal["share", "wait", "abort"] = "share"
    """Without a broker: start requests within this worker's share, queue them, or also cut open streams."""
    drain_delay: Seconds = 0
    """The shortest drain: how long to keep serving while readiness fails, so that a balancer notices."""
    drain_timeout: Seconds = 600
    """After that, how long open requests may take before they are cut."""
    tenant_header: HeaderName | None = None
    """A header in which your own gateway names the tenant, in place of a key."""
    gateways: Annotated[tuple[IPvAnyNetwork, ...], BeforeValidator(listed)] = (
        ip_network("127.0.0.0/8"),
        ip_network("::1/128"),
    )
    """The addresses or networks from which that header is believed."""
    tls: ServerTls = ServerTls()
    broker_tls: Tls = Tls()
    limits: Limits = Limits()
    timeouts: ClientTimeouts = ClientTimeouts()


Name = Annotated[str, Field(min_length=1, max_length=256)]


class _ProblemAt(ValueError):
    def __init__(self, key: tuple[str, ...], cause: str) -> None:
        super().__init__(cause)
        self.key = key


class Config(Section):
    """A whole configuration file."""

    pools: Annotated[dict[Name, PoolConfig], Field(max_length=10_000)] = {}
    """By name. URLs on the command line make the pool `default`."""
    defaults: PoolSettings = PoolSettings()
    """Settings for every pool that does not have its own."""
    tenants: Annotated[dict[Name, TenantConfig], Field(max_length=10_000)] = {}
    """By name. If there are none, no key is needed."""
    broker: BrokerConfig = BrokerConfig()
    frontend: FrontendConfig = FrontendConfig()

    @model_validator(mode="after")
    def _tenants_name_pools_rightly(self) -> Self:
        """A pool may be added at run time, so only a near miss is taken for a mistake."""
        for name, tenant in self.tenants.items():
            for pool in set(tenant.pools) - self.pools.keys():
                if close := get_close_matches(pool, self.pools, n=1, cutoff=0.7):
                    cause = f"there is no pool {pool!r}; did you mean {close[0]!r}?"
                    raise _ProblemAt(("tenants", name, "pools"), cause)
        return self

    @model_validator(mode="after")
    def _keys_have_one_owner(self) -> Self:
        owners: dict[str, str] = {}
        for name, tenant in self.tenants.items():
            for key in tenant.all_key_hashes:
                if owners.setdefault(key, name) != name:
                    raise _ProblemAt(("tenants", name), f"one of its keys also belongs to {owners[key]!r}")
        return self
