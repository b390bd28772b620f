"""The broker's settings."""

from __future__ import annotations

import re
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from capq.config.election import ElectionUrl, EtcdAccess
from capq.config.sections import MIB, Section, ServerTls
from capq.config.values import HeaderValue, Port, Seconds, Size, Timer, listed
from capq.net.addresses import BROKER_PORT

NO_STORE = "none"

# It has one reading only, so that no part of a password can pass for a host or a database, and be shown.
_POSTGRES_URL = re.compile(
    r"([^@/?]*@)?((\[[^@/?\]]+\]|[^@/?:,\[]*)(:\d{1,5})?(,|(?=[/?]|$)))+(/[^@?]*)?(\?[^@]*)?", re.DOTALL
)
_BAD_ESCAPE = re.compile(r"%(?![0-9a-fA-F]{2})|%00")
_MEANT_FOR_POSTGRES = re.compile(r"^postgres(ql)?:|password\s*=|:[^/]*@", re.IGNORECASE)


def is_postgres(place: str) -> bool:
    return place.startswith("postgresql://")


def _store_place(text: str) -> str:
    scheme, mark, rest = (text := text.strip()).partition("://")
    if not mark and text and not _MEANT_FOR_POSTGRES.search(text):
        return NO_STORE if text.lower() == NO_STORE else text
    if scheme.lower() == "sqlite" and rest.startswith("/"):
        return rest[1:]
    if scheme.lower().partition("+")[0] not in ("postgres", "postgresql"):
        raise ValueError("expected postgresql://USER:PASSWORD@HOST/DATABASE, the path of a file, or none")
    if not _POSTGRES_URL.fullmatch(rest) or _BAD_ESCAPE.search(rest):
        cause = "expected postgresql://USER:PASSWORD@HOST:PORT/DATABASE"
        raise ValueError(f"{cause}; in a password, write @ / ? % as %40 %2F %3F %25, or set PGPASSWORD")
    return f"postgresql://{rest}"


StorePlace = Annotated[str, AfterValidator(_store_place)]


class SessionTimers(Section):
    """The timers of docs/guarantees.md. Frontends learn them from the broker."""

    beat: Timer = 0.5
    """The time between heartbeats."""
    timeout: Timer = 3
    """How long a frontend may rely on its slots after it sent a heartbeat that was answered."""
    margin: Timer = 1
    """How much longer than `timeout` the broker waits before it frees a silent frontend's slots."""

    @model_validator(mode="after")
    def _beats_fit(self) -> Self:
        if self.timeout < 2 * self.beat:
            raise ValueError("`timeout` must be at least twice `beat`")
        return self


class BrokerConfig(Section):
    """The settings of `capq broker`, and of the broker inside `capq serve`."""

    host: str | None = None
    """The address for gRPC. Default: 127.0.0.1. Under `serve`, setting it lets other frontends join."""
    port: Port = BROKER_PORT
    """The port for gRPC."""
    admin_host: str = "127.0.0.1"
    """The address for the dashboard and metrics. Beyond loopback, callers must send one of the secrets."""
    admin_port: Port | None = None
    """The port for the dashboard and metrics. Default: 7772 if it is free."""
    scaler_port: Annotated[Port, Field(ge=1)] | None = None
    """A port on `host` where KEDA can ask how many replicas a pool wants, with no secret and no TLS.
    Default: none."""
    token: HeaderValue | None = Field(default=None, repr=False)
    """A secret that every caller must send. Frontends and the CLI read it from this key too."""
    read_token: HeaderValue | None = Field(default=None, repr=False)
    """A second secret, for callers that may only inspect."""
    tls: ServerTls = ServerTls()
    read_only_names: Annotated[tuple[str, ...], BeforeValidator(listed)] = ()
    """Client certificates with one of these names may only inspect."""
    insecure: bool = False
    """Trust the network: listen beyond loopback with neither a secret nor client certificates, and send keys
    and etcd's password without TLS. It implies `frontend.insecure`."""
    run_dir: str | None = None
    """A private folder for the store and for run-time changes. Default: one under `~/.local/state/capq`."""
    store: StorePlace | None = Field(default=None, repr=False)
    """Where usage, keys and tenants are kept: a `postgresql://` URL, an SQLite file, or `none`. Default:
    `store.db` in the run dir, or with `elect`, `none`."""
    index_memory: Size = 256 * MIB
    """The memory for the broker's index of prompts, conversations and stored responses."""
    record_trace: str | None = None
    """A file to append a trace to, for `capq simulate`. It holds times, lengths and hashes, never text."""
    elect: ElectionUrl | None = None
    """`etcd://HOST:PORT/NAME` or `kubernetes://NAMESPACE/NAME`. Of the brokers that share it, one leads."""
    elect_lease: Annotated[Seconds, Field(ge=1, le=3600, multiple_of=1)] = 4
    """How long a silent leader keeps the others waiting, in whole seconds."""
    etcd: EtcdAccess = EtcdAccess()
    session: SessionTimers = SessionTimers()

    @property
    def has_store(self) -> bool:
        """Whether it has a store. Elected brokers have none by default, as each sees only some usage."""
        return self.store != NO_STORE and bool(self.store or not self.elect)

    @property
    def checks_callers(self) -> bool:
        return bool(self.token or self.tls.ca)

    @model_validator(mode="after")
    def _readers_need_authentication(self) -> Self:
        if self.read_token and (not self.checks_callers or self.read_token == self.token):
            raise ValueError("`read_token` needs a different `token`, or callers could simply leave it out")
        if self.read_only_names and not self.tls.ca:
            raise ValueError("`read_only_names` needs `tls.ca`")
        return self
