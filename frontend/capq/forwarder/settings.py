"""The keys of llm-engine's file, with its defaults, and the few that capq adds."""

from __future__ import annotations

import socket
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from capq.config.frontend import FrontendConfig
from capq.config.pools import Timeouts
from capq.config.sections import Section
from capq.config.values import Count, Port, UrlPath, listed
from capq.forwarder.callbacks import Destination, allowed_host
from capq.net.addresses import join, replica_url

Paths = Annotated[tuple[UrlPath, ...], BeforeValidator(listed)]
Hook = Annotated[Literal["callback", "logging"], BeforeValidator(lambda name: str(name).lower())]


class Service(Section):
    """What `sync` and `stream` have in common."""

    user_port: Annotated[int, Field(ge=1, le=65535)] = 5005
    user_hostname: str = "localhost"
    """Any host will do. Two services each have their own `max_concurrency`, and may not share a route."""
    use_grpc: bool = False
    predict_route: UrlPath = "/predict"
    healthcheck_route: UrlPath = "/readyz"
    """Where `sync` and `stream` name one service, the route of `sync` is probed."""
    batch_route: str | None = None
    model_engine_unwrap: bool = True
    """If false, or without `args`, the service gets the whole envelope, with no defaults filled in."""
    serialize_results_as_string: bool = False
    """SERIALIZE_RESULTS_AS_STRING sets it too. A request's own, in `args`, wins, unwrapped or not."""
    extra_routes: Paths = ()
    routes: Paths = ()
    forwarder_type: Literal["default", "passthrough"] = "default"
    """With `passthrough`, answers are relayed as they come, for routes of `sync` and of `stream` alike."""

    @property
    def url(self) -> str:
        return replica_url(join(self.user_hostname, self.user_port))

    @property
    def listed_routes(self) -> tuple[str, ...]:
        return self.extra_routes + self.routes

    @property
    def all_routes(self) -> tuple[str, ...]:
        return (self.predict_route, *self.listed_routes)

    @field_validator("user_hostname")
    @classmethod
    def _is_a_host(cls, text: str) -> str:
        host, port = allowed_host(text)
        if port:
            raise ValueError("expected a host alone; its port goes in `user_port`")
        return host

    @field_validator("use_grpc")
    @classmethod
    def _speaks_http(cls, use_grpc: bool) -> bool:
        if use_grpc:
            raise ValueError("the service must speak HTTP, as with llm-engine; set it to false")
        return use_grpc

    @field_validator("batch_route")
    @classmethod
    def _has_no_batches(cls, route: str | None) -> None:
        if route not in (None, "", "null", "None"):
            raise ValueError("batches are not supported, as with llm-engine; set it to null")


class SyncService(Service):
    serialize_results_as_string: bool = True
    wrap_response: bool = True
    forward_http_status: bool = False
    forward_http_status_in_body: bool = False


class CallbackAuth(Section):
    """llm-engine accepts `mtls` too, and then calls back as if there were no auth."""

    kind: Literal["basic", "mtls"] = "basic"
    username: str = ""
    password: str = Field(default="", repr=False)
    cert: str = ""
    key: str = Field(default="", repr=False)


def _url(text: str) -> str:
    return Destination.parse(text).url


class HookSettings(Section):
    """The keys of llm-engine's endpoint config, and `allowed_callback_hosts` and `log_sink`."""

    post_inference_hooks: Annotated[tuple[Hook, ...], BeforeValidator(listed)] | None = None
    """Default: each hook that has somewhere to send."""
    default_callback_url: Annotated[str, AfterValidator(_url)] | None = None
    default_callback_auth: CallbackAuth | None = None
    allowed_callback_hosts: Annotated[tuple[str, ...], BeforeValidator(listed)] = ()
    log_sink: str | None = None
    """A file to append to, or a URL to post to."""
    user_id: str = ""
    endpoint_id: str | None = None
    endpoint_name: str | None = None
    endpoint_type: str | None = None
    bundle_id: str | None = None
    labels: dict[str, str] = Field(default_factory=dict)

    @property
    def calls_back(self) -> bool:
        if self.post_inference_hooks is None:
            return bool(self.default_callback_url or self.allowed_callback_hosts)
        return "callback" in self.post_inference_hooks

    @property
    def logs(self) -> bool:
        if self.post_inference_hooks is None:
            return bool(self.log_sink)
        return "logging" in self.post_inference_hooks

    @field_validator("allowed_callback_hosts")
    @classmethod
    def _are_hosts(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        for entry in entries:
            allowed_host(entry)
        return entries

    @field_validator("log_sink")
    @classmethod
    def _is_a_sink(cls, sink: str | None) -> str | None:
        return _url(sink) if sink and "://" in sink else sink

    @model_validator(mode="after")
    def _has_a_sink(self) -> Self:
        if self.logs and not self.log_sink:
            raise ValueError("the logging hook needs a sink; add `--set hooks.log_sink=FILE_OR_URL`")
        return self


def _every_address() -> str:
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


class Frontend(FrontendConfig):
    host: Annotated[str, AfterValidator(lambda host: host.strip("[]"))] = Field(
        default_factory=_every_address
    )
    port: Port = 5000


class Settings(Section):
    max_concurrency: Count = 100
    """Hooks and token counting do not count. A 429 or 503 from the service lowers the limit for a moment."""
    sync: SyncService | None = None
    stream: Service | None = None
    hooks: HookSettings = HookSettings()
    frontend: Frontend = Field(default_factory=Frontend)
    """Its `limits.body_size` bounds an envelope or an answer, and `limits.buffered_body_size` one event."""
    timeouts: Timeouts = Timeouts()
    # llm-engine's files may have these, and its HTTP forwarder reads none. `async` is for its Celery worker.
    name: str = ""
    passthrough: Any = None
    async_: Any = Field(default=None, alias="async", exclude=True)

    @property
    def services(self) -> list[Service]:
        return [service for service in (self.sync, self.stream) if service]
