"""OpenTelemetry traces: a span for each request, and under it one for each wait and each leg.

Only a frontend with `traces` on imports this. The standard OTEL_* variables say where spans go, and how many.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from importlib.metadata import version
from time import monotonic, time_ns

import anyio
from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from capq.apis.endpoints import Endpoint
from capq.apis.http import Headers, Request, without
from capq.frontend.telemetry.span_export import QuietExporter
from capq.frontend.telemetry.summary import Summary
from capq.protocol.enums import Outcome
from capq.session.leases import OwnLease

LAST_EXPORT_S = 3.0

_METHODS = frozenset([b"GET", b"HEAD", b"POST", b"PUT", b"PATCH", b"DELETE", b"OPTIONS"])
_W3C = TraceContextTextMapPropagator()
_W3C_HEADERS = (b"traceparent", b"tracestate")
# Span attribute: field of the summary. The names are OpenTelemetry's where it has one.
_ATTRIBUTES = {
    "http.request.method": "method",
    "http.response.status_code": "status",
    "url.path": "path",
    "client.address": "client",
    "error.type": "error",
    "gen_ai.request.model": "model",
    "gen_ai.usage.input_tokens": "prompt_tokens",
    "gen_ai.usage.cache_read.input_tokens": "cached_tokens",
    "gen_ai.usage.output_tokens": "output_tokens",
    "capq.request_id": "request_id",
    "capq.tenant": "tenant",
    "capq.pool": "pool",
    "capq.replica": "replica",
    "capq.prefill_replica": "prefill_replica",
    "capq.retries": "retries",
    "capq.resumes": "resumes",
    "capq.not_resumed": "not_resumed",
}
# OpenTelemetry's name for what a route does, by how the route ends. The first that fits wins.
_OPERATIONS = {
    "chat": ("/chat/completions", "/chat", "/messages", "/responses"),
    "text_completion": ("/completions", "/completion", "/generate", "/generate_stream", "/infill"),
    "embeddings": ("/embeddings", "/embedding", "/embed"),
}


class Tracing:
    def __init__(self, scheme: str) -> None:
        self._scheme = scheme
        ours = Resource.create({"service.name": "capq", "service.version": version("capq")})
        self._exporter = QuietExporter()
        resource = ours.merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(self._exporter))
        self._tracer = self._provider.get_tracer("capq")

    def begin(self, request: Request, endpoint: Endpoint, now: float) -> Trace:
        """Starts a trace. It removes the client's trace headers, since each leg sends its own."""
        given = {
            name.decode(): request.fields[name].decode("latin-1")
            for name in _W3C_HEADERS
            if name in request.fields
        }
        if given:
            request.headers = without(request.headers, _W3C_HEADERS)
        # Backends index names, so a client must not be able to invent them.
        method = request.method.decode() if request.method in _METHODS else "HTTP"
        route = endpoint.route
        operation = next((name for name, endings in _OPERATIONS.items() if route.endswith(endings)), "")
        known = {"url.scheme": self._scheme, "http.route": route, "gen_ai.operation.name": operation}
        attributes = {key: value for key, value in known.items() if value}
        return Trace(self._tracer, f"{method} {route}".strip(), attributes, _W3C.extract(given), now)

    async def close(self) -> None:
        """Exports the last spans. A collector that is down must not hold up the exit."""
        if not self._exporter.is_failing:
            await anyio.to_thread.run_sync(_within, LAST_EXPORT_S, self._provider.shutdown)


class Trace:
    def __init__(
        self, tracer: Tracer, name: str, attributes: dict[str, str], parent: Context, now: float
    ) -> None:
        self._tracer = tracer
        self._epoch_ns = time_ns() - int(monotonic() * 1e9)
        self._span = tracer.start_span(name, parent, SpanKind.SERVER, attributes, start_time=self._ns(now))
        self._context = set_span_in_context(self._span)
        self._leg: Span | None = None
        self.id = f"{self._span.get_span_context().trace_id:032x}"

    def granted(self, lease: OwnLease) -> None:
        self._waited(lease, lease.granted_at)
        where = {"capq.replica": lease.replica}
        self._leg = self._tracer.start_span(
            "replica", self._context, SpanKind.CLIENT, where, start_time=self._ns(lease.granted_at)
        )

    def headers_for_replica(self) -> Headers:
        headers: dict[str, str] = {}
        _W3C.inject(headers, set_span_in_context(self._leg or self._span))
        return [(name.encode(), value.encode()) for name, value in headers.items()]

    def first_token(self, now: float) -> None:
        if self._leg:
            self._leg.add_event("first token", timestamp=self._ns(now))

    def released(self, lease: OwnLease, outcome: Outcome, now: float) -> None:
        leg, self._leg = self._leg, None
        if leg is None:
            self._waited(lease, now)
            return
        if outcome not in (Outcome.SERVED, Outcome.UNSPECIFIED):
            leg.set_status(StatusCode.ERROR, outcome.name.lower())
        leg.end(self._ns(now))

    def end(self, summary: Summary, now: float) -> None:
        span = self._span
        if span.is_recording():
            span.set_attributes(
                {key: value for key, field in _ATTRIBUTES.items() if (value := getattr(summary, field))}
            )
            if summary.status >= 500:
                span.set_status(StatusCode.ERROR, summary.error or None)
        span.end(self._ns(now))

    def _waited(self, lease: OwnLease, until: float) -> None:
        if self._span.is_recording():
            span = self._tracer.start_span("queue", self._context, start_time=self._ns(lease.asked_at))
            span.end(self._ns(until))

    def _ns(self, now: float) -> int:
        return self._epoch_ns + int(now * 1e9)


def _within(seconds: float, work: Callable[[], None]) -> None:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(seconds)
