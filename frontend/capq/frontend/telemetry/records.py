"""Follows each request for the metrics, and for the access log and the traces where those are on."""

from __future__ import annotations

import itertools
import logging
import math
import re
import secrets
from datetime import UTC, datetime, timedelta
from time import monotonic
from typing import TYPE_CHECKING, Final

from capq.apis.endpoints import Endpoint
from capq.apis.http import Headers, Request
from capq.config.frontend import FrontendConfig
from capq.frontend.telemetry.access_log import AccessLog
from capq.frontend.telemetry.metrics import WorkerMetrics
from capq.frontend.telemetry.summary import Summary
from capq.protocol.enums import Outcome
from capq.protocol.messages import BATCH_PRIORITY, NO_USAGE, Acquire, Release, Usage, UsageReport
from capq.protocol.usage import report_of
from capq.session.leases import OwnLease

if TYPE_CHECKING:
    from capq.frontend.telemetry.tracing import Trace, Tracing

log: Final = logging.getLogger(__name__)

MAX_PATH_LENGTH: Final = 1024
WARNING_GAP_S: Final = 10.0  # A replica that dies cuts all its streams at once.

MAX_ID_BYTES: Final = 200
_ID_BYTES: Final = re.sub(rb"[^!-~]", b"\0", bytes(range(256)))  # It turns the others into zeros.


class Telemetry:
    """The places where a worker tells of its requests."""

    def __init__(self, settings: FrontendConfig, metrics: WorkerMetrics) -> None:
        self.metrics = metrics
        self.log = AccessLog(settings.access_log) if settings.access_log else None
        self.tracing: Tracing | None = None
        if settings.traces:
            from capq.frontend.telemetry import tracing  # It needs an extra.

            self.tracing = tracing.Tracing("https" if settings.tls.cert else "http")
        self._ids = map((secrets.token_hex(6).encode() + b"-%x").__mod__, itertools.count())
        self._warned_at = -math.inf

    def request_id(self, request: Request) -> bytes:
        given = request.fields.get(b"x-request-id", b"")
        is_usable = 0 < len(given) <= MAX_ID_BYTES and 0 not in given.translate(_ID_BYTES)
        return given if is_usable else next(self._ids)

    def record(self, request: Request, endpoint: Endpoint) -> Record:
        return Record(self, request, endpoint)

    def warn_not_resumed(self, request_id: bytes, pool: str, reason: str, now: float) -> None:
        if now - self._warned_at >= WARNING_GAP_S:
            self._warned_at = now
            log.warning(
                "Stream %s of pool %s failed, and was not resumed: %s", request_id.decode(), pool, reason
            )

    async def close(self) -> None:
        for each in (self.log, self.tracing):
            if each:
                await each.close()


class Record:
    """What has happened to one request so far."""

    def __init__(self, telemetry: Telemetry, request: Request, endpoint: Endpoint) -> None:
        self.request_id = telemetry.request_id(request)
        self.started_at = monotonic()
        self._request = request
        self._endpoint = endpoint
        self._telemetry = telemetry
        self._metrics = telemetry.metrics
        self._log = telemetry.log
        self._tracing = telemetry.tracing
        self._trace: Trace | None = None
        self._first_token_s: float | None = None
        self._retries = self._resumes = 0
        self._is_batch = False  # Such a request waits and is refused by design, so it is counted apart.
        self._not_resumed = self._prefill_replica = ""
        self._last_lease: OwnLease | None = None
        self._paid: Acquire | None = None
        self._outcome, self._usage = Outcome.UNSPECIFIED, NO_USAGE

    def begin(self) -> None:
        if self._tracing:
            self._trace = self._tracing.begin(self._request, self._endpoint, self.started_at)

    def granted(self, lease: OwnLease) -> None:
        self._is_batch |= lease.acquire.priority == BATCH_PRIORITY
        if self._trace:
            self._trace.granted(lease)

    def headers_for_replica(self) -> Headers:
        return self._trace.headers_for_replica() if self._trace else []

    def first_token(self, pool: str, now: float) -> None:
        if self._first_token_s is None:  # A resumed stream has a first token for each leg.
            self._first_token_s = now - self.started_at
            if not self._is_batch:
                self._metrics.samples[pool].first_tokens_s.append(self._first_token_s)
        if self._trace:
            self._trace.first_token(now)

    def prefilled(self, lease: OwnLease) -> None:
        self._prefill_replica = lease.replica

    def retried(self, pool: str, *, is_resumed: bool) -> None:
        if is_resumed:
            self._resumes += 1
            self._metrics.count("resumes", pool)
        else:
            self._retries += 1
            self._metrics.count("retries", pool)

    def not_resumed(self, pool: str, obstacle: str) -> None:
        self._not_resumed = obstacle
        reason = obstacle.partition(": ")[0]  # What follows may be the client's words.
        self._metrics.count("streams_not_resumed", pool, reason)
        self._telemetry.warn_not_resumed(self.request_id, pool, reason, monotonic())

    def released(self, lease: OwnLease, outcome: Outcome) -> None:
        self._last_lease = lease
        self._is_batch |= lease.acquire.priority == BATCH_PRIORITY
        if self._trace:
            self._trace.released(lease, outcome, monotonic())

    def paid(self, acquire: Acquire, outcome: Outcome, usage: Usage) -> None:
        self._paid, self._outcome, self._usage = acquire, outcome, usage

    def finished(self, status: int, error_code: str, pool: str, tenant: str, queued_s: float | None) -> None:
        """Tells of the request's end. `queued_s` is None if it never asked for a slot."""
        now = monotonic()
        if self._is_batch:
            self._metrics.count("batch_requests", pool, str(status))
        else:
            samples = self._metrics.samples[pool]
            samples.statuses.append(status)
            samples.durations_s.append(now - self.started_at)
            if queued_s is not None:
                samples.queue_waits_s.append(queued_s)
            if error_code:
                self._metrics.error(pool, error_code)
        if self._log or self._trace:
            summary = self._summary(status, now - self.started_at, queued_s or 0.0)
            summary.error, summary.pool, summary.tenant = error_code, pool, tenant
            if self._trace:
                self._trace.end(summary, now)
            if self._log:
                self._log.add(summary)
        self._last_lease = None  # Its listener leads back here, and the cycle would wait for the collector.

    def _summary(self, status: int, duration_s: float, queued_s: float) -> Summary:
        request, lease = self._request, self._last_lease
        started = datetime.now(UTC) - timedelta(seconds=duration_s)
        release = Release(0, self._outcome, *self._usage)
        used = report_of(self._paid, release, 0.0) if self._paid else UsageReport()
        return Summary(
            time=started.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            request_id=self.request_id.decode(),
            client=request.peer,
            method=request.method[:MAX_PATH_LENGTH].decode("latin-1"),
            path=request.path[:MAX_PATH_LENGTH].decode(errors="replace"),
            status=status,
            model=lease.acquire.model if lease else "",
            replica=lease.replica if lease else "",
            prefill_replica=self._prefill_replica,
            retries=self._retries,
            resumes=self._resumes,
            not_resumed=self._not_resumed,
            queue_ms=_ms(queued_s),
            first_token_ms=None if self._first_token_s is None else _ms(self._first_token_s),
            duration_ms=_ms(duration_s),
            trace_id=self._trace.id if self._trace else "",
            key=lease.acquire.key if lease else "",
            prompt_tokens=used.prompt_tokens,
            cached_tokens=used.cached_tokens,
            output_tokens=used.output_tokens,
            estimated=used.estimated_requests > 0,
        )


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 1)
