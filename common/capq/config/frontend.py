"""A frontend's settings."""

from __future__ import annotations

from ipaddress import ip_network
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, IPvAnyNetwork

from capq.config.sections import GIB, KIB, MIB, Section, ServerTls, Tls
from capq.config.values import (
    BrokerAddresses,
    Count,
    HeaderName,
    PathPrefix,
    Port,
    Seconds,
    Size,
    Timer,
    listed,
)
from capq.net.addresses import BROKER_PORT, FRONTEND_PORT, is_loopback

OPEN_FRONTEND = (
    "anyone who can reach this frontend would use the replicas' keys. Configure `tenants`, require client "
    "certificates with TLS (`frontend.tls.ca`), or pass --insecure (`frontend.insecure: true`)"
)


def _check_store(place: str | None) -> str | None:
    if place and "://" in place and not place.startswith(("s3://", "gs://", "az://")):
        raise ValueError("must be a folder, or a URL that starts with s3://, gs:// or az://")
    return place


class Limits(Section):
    """What one frontend worker accepts."""

    head_size: Size = 64 * KIB
    """A request's line and headers. Past it: 431."""
    body_size: Size = GIB
    """A request's body. Past it: 413."""
    buffered_body_size: Size = 32 * MIB
    """A larger body streams through, with no affinity and no retry once it has begun, unless capq needs all
    of it to route it or to check it."""
    min_upload_rate: Annotated[float, Field(ge=0)] = 500
    """Bytes a second, over each `body` timer, of a body that streams through. Below it: 408."""
    waiting_bodies_size: Size = GIB
    """All bodies held in memory. Past it, the tenant with the lowest priority and the most bytes gets 503."""
    connections: Count = 50_000
    """Open client connections, or fewer if the limit on open files is low. Past it: 503."""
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


class Batches(Section):
    """OpenAI's files and batches, where capq serves them itself."""

    serve: Literal["auto", "always", "never"] = "auto"
    """With `auto`, capq serves them unless a replica may have that API itself."""
    store: Annotated[str | None, AfterValidator(_check_store)] = None
    """A folder, or an `s3://`, `gs://` or `az://` URL, whose credentials come from the environment. Frontends
    on several hosts need the same one. Default: the run dir. A change needs a restart."""
    stored_size: Size = 10 * GIB
    """One tenant's files, results included. Past it, uploads and new batches get 413."""
    open_batches: Count = 100
    """One tenant's batches that have not ended. Past it: 429."""


class FrontendConfig(Section):
    """The settings of `capq frontend`, and of the frontend inside `capq serve`."""

    host: str = "127.0.0.1"
    """The address for HTTP."""
    port: Port = FRONTEND_PORT
    """The port for HTTP/1.1 and HTTP/2."""
    grpc_port: Port | None = None
    """A second port, for setups that keep gRPC apart. Both serve everything."""
    root_path: PathPrefix = "/"
    """A prefix before all routes. Routing ignores it, and the path is forwarded whole."""
    run_dir: str | None = None
    """A private folder for this frontend. `capq node` and `--take-over` find it there. Under `serve`, it is
    the broker's run dir too."""
    workers: Annotated[int, Field(ge=1, le=256)] = 1
    """Processes that share the port."""
    broker: BrokerAddresses = f"127.0.0.1:{BROKER_PORT}"
    """`HOST:PORT` of the broker. Of several, with commas between them, the leader is used."""
    zone: str = ""
    """The frontend's zone. Replicas in the same zone are preferred when that costs little."""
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
    """The addresses or networks from which that header is trusted."""
    access_log: str | None = None
    """A file to append a line of JSON to for each request, or `-` for standard output."""
    traces: bool = False
    """Send OpenTelemetry traces to where the `OTEL_*` variables say. Needs the extra `otel`."""
    insecure: bool = False
    """Beyond loopback, add the replicas' keys to requests from clients that nothing checks."""
    tls: ServerTls = ServerTls()
    broker_tls: Tls = Tls()
    limits: Limits = Limits()
    timeouts: ClientTimeouts = ClientTimeouts()
    batches: Batches = Batches()

    @property
    def lets_anyone_in(self) -> bool:
        """Whether only tenants could keep strangers out, and the operator has not accepted that."""
        return not (self.insecure or self.tls.ca or is_loopback(self.host))
