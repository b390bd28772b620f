"""Sends spans over OTLP, as the standard OTEL_* variables say."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from importlib import import_module

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

_PACKAGES = {"http/protobuf": "http", "grpc": "grpc"}

log = logging.getLogger(__name__)


def exporter_class() -> type[SpanExporter]:
    """Raises ValueError for a variable that cannot work."""
    protocol, endpoint = _variable("PROTOCOL") or "http/protobuf", _variable("ENDPOINT")
    if protocol not in _PACKAGES:
        raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be {' or '.join(_PACKAGES)}, not {protocol!r}")
    if protocol != "grpc" and endpoint and not endpoint.lower().startswith(("http://", "https://")):
        raise ValueError("OTEL_EXPORTER_OTLP_ENDPOINT must start with http:// or https://")
    module = import_module(f"opentelemetry.exporter.otlp.proto.{_PACKAGES[protocol]}.trace_exporter")
    kind: type[SpanExporter] = module.OTLPSpanExporter
    return kind


class QuietExporter(SpanExporter):
    """Says once that the collector is away, and once that it is back. The library says so for every try."""

    def __init__(self) -> None:
        self.is_failing = False
        self._exporter = exporter_class()()
        self._complaints = _FirstMessage()
        library = logging.getLogger("opentelemetry.exporter")
        library.addHandler(self._complaints)
        library.propagate = False

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        self._complaints.first = ""
        try:
            result = self._exporter.export(spans)
        except OSError as error:  # older versions let it through
            self._complaints.first, result = str(error), SpanExportResult.FAILURE
        was_failing, self.is_failing = self.is_failing, result is not SpanExportResult.SUCCESS
        if self.is_failing and not was_failing:
            log.warning("Spans are being lost until the collector takes them: %.400s", self._complaints.first)
        elif was_failing and not self.is_failing:
            log.info("The collector takes spans again")
        return result

    def shutdown(self) -> None:
        self._exporter.shutdown()


class _FirstMessage(logging.Handler):
    first = ""

    def emit(self, record: logging.LogRecord) -> None:
        self.first = self.first or record.getMessage()


def _variable(name: str) -> str:
    names = (f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}")
    return next(filter(None, map(os.environ.get, names)), "").strip()
