"""Follows one exchange for the access log and the traces. Where both are off, no `Record` is made."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import TYPE_CHECKING

from capq.client.claims import Claim
from capq.client.session import Usage
from capq.frontend.http import Headers
from capq.frontend.summary import Summary
from capq.protocol.messages import Outcome

if TYPE_CHECKING:
    from capq.frontend.exchange import Exchange

LONGEST_PATH = 1024


class Record:
    def __init__(self, exchange: Exchange) -> None:
        request, tracing = exchange.request, exchange.worker.tracing
        self._started_at = exchange.started_at
        self._log = exchange.worker.access_log
        self._trace = tracing.begin(request, exchange.endpoint, exchange.started_at) if tracing else None
        self._leases = 0
        self.summary = Summary(
            time=datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            request_id=exchange.id.decode(),
            client=request.peer,
            method=request.method[:LONGEST_PATH].decode("latin-1"),
            path=request.target.partition(b"?")[0][:LONGEST_PATH].decode(errors="replace"),
            status=0,
            queue_ms=0.0,
            duration_ms=0.0,
            trace_id=self._trace.id if self._trace else "",
        )

    def granted(self, claim: Claim) -> None:
        if self._trace:
            self._trace.granted(claim)

    def headers_for_replica(self) -> Headers:
        return self._trace.headers_for_replica() if self._trace else []

    def first_token(self, now: float) -> None:
        self.summary.first_token_ms = _ms(now - self._started_at)
        if self._trace:
            self._trace.first_token(now)

    def released(self, claim: Claim, outcome: Outcome, usage: Usage, now: float) -> None:
        summary = self.summary
        summary.model, summary.replica, summary.retries = claim.acquire.model, claim.replica, self._leases
        summary.prompt_tokens, summary.cached_tokens, summary.output_tokens = usage
        self._leases += 1
        if self._trace:
            self._trace.released(claim, outcome, now)

    def finished(self, status: int, pool: str, tenant: str, queued_s: float, now: float) -> None:
        summary = self.summary
        summary.status, summary.pool, summary.tenant = status, pool, tenant
        summary.queue_ms, summary.duration_ms = _ms(queued_s), _ms(now - self._started_at)
        if self._trace:
            self._trace.end(summary, now)
        if self._log:
            self._log.add(summary)


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 1)
