"""Follows a prompt from the prefill replica that computes it to the decode replica that fetches it."""

from __future__ import annotations

import json
import math
from time import monotonic

from capq.admission.admission import Admission
from capq.admission.ticket import Ticket
from capq.apis import errors
from capq.frontend.legs.leg import Leg, Patience
from capq.frontend.legs.prefill import Prefill
from capq.frontend.legs.render import Outgoing, for_prefill, headers_for
from capq.frontend.legs.verdicts import LegResult
from capq.frontend.retry import Failure
from capq.frontend.telemetry.records import Record
from capq.frontend.upstream.calls import call
from capq.frontend.upstream.replicas import ReplicaClient, ReplicaClients
from capq.protocol.enums import Outcome
from capq.protocol.messages import Usage
from capq.session.leases import OwnLease

FRESH_S = 10.0  # vLLM keeps a prompt's blocks for 30 s, and may then give them to another.
DISCARD_TIMEOUT_S = 5.0


class Handover:
    """One request's computed prompt. It outlives a decode leg that reached no replica."""

    def __init__(
        self, admission: Admission, replicas: ReplicaClients, ticket: Ticket, record: Record
    ) -> None:
        self.prefill: Prefill | None = None  # Under the lease that the request holds now.
        self.fields: dict[str, object] = {}  # A decode replica finds the prompt by them.
        self._admission = admission
        self._replicas = replicas
        self._ticket = ticket
        self._record = record
        self._prefilled_at, self._prefilled_for = 0.0, ticket.target

    async def run(self, lease: OwnLease, outgoing: Outgoing, patience: Patience) -> bool:
        """Has the prompt computed, once for each lease. It says whether the prefill replica failed."""
        if self.prefill or not (replica := self._replicas.get(lease.replica, self._ticket.target.pool)):
            return False
        headers = headers_for(self._ticket, self._record, replica, lease.rank)
        outgoing = for_prefill(self._ticket.request, outgoing, headers)
        prefill = self.prefill = Prefill(self._admission.driver, lease, replica, outgoing, patience)
        self.fields = await prefill.run()
        self._prefilled_at, self._prefilled_for = monotonic(), self._ticket.target
        self._record.prefilled(lease)
        return prefill.outcome is Outcome.FAILED

    def check_timers(self, decode: Leg | None, now: float) -> LegResult | None:
        """Gives the result with which the decode leg must end, if the prefill has doomed it."""
        if not (prefill := self.prefill):
            return None
        pool = self._ticket.target.pool
        has_other_way = not prefill.style.is_simultaneous or self._ticket.other_replicas(prefilling=True)
        prefill.check_timers(now, has_other_way=bool(has_other_way))
        error, failure = prefill.rejection, None
        if now - prefill.lease.granted_at >= (pool.total_timeout_s or math.inf):
            error = errors.timed_out("total", pool.total_timeout_s)
        elif not (prefill.style.is_simultaneous and decode and not decode.status):
            return None
        elif prefill.has_failed:  # The decode replica would wait for minutes, through no fault of its own.
            is_unreachable = prefill.outcome is Outcome.UNREACHABLE
            failure = Failure.PREFILL_UNREACHABLE if is_unreachable else Failure.PREFILL_FAILED
            error = errors.replica_failed(prefill.lease.replica, failure.cause)
        return LegResult(error.status, Outcome.UNSPECIFIED, error, failure) if error else None

    def decode_failed(self, failure: Failure) -> Failure:
        """Gives what the failure of a decode leg means, where that leg was to fetch a prompt."""
        is_simultaneous = bool(self.prefill and self.prefill.style.is_simultaneous)
        if failure is Failure.ERRORED and self.fields:
            failure = Failure.PREFILL_FAILED if is_simultaneous else Failure.NOT_FETCHED
        if is_simultaneous or failure is not Failure.UNREACHABLE:
            self.forget()  # A decode replica frees the prompt even if it refuses the request.
        return failure

    def stop(self, usage: Usage) -> Usage:
        """Ends the prefill with its lease, and corrects the usage that the decode replica gave."""
        prefill, self.prefill = self.prefill, None
        if not prefill:
            return usage
        prefill.stop()
        # A decode replica may count all that it has fetched as cached.
        return usage._replace(cached_tokens=min(prefill.cached_tokens, usage.prompt_tokens))

    def forget(self) -> None:
        """Leaves the prompt to the decode replica that has been told of it."""
        self.fields = {}

    def discard_if_stale(self, now: float) -> None:
        if now - self._prefilled_at > FRESH_S or self._ticket.target is not self._prefilled_for:
            self.discard()

    def discard(self) -> None:
        """Has a decode replica free a prompt that nobody will fetch. That takes none of its slots."""
        fields, self.fields = self.fields, {}
        decoder = self._any_decoder() if fields else None
        if decoder and (handover := decoder.engine.handover) and (request := handover.discard_request):
            body = json.dumps({**(request.body or {}), **fields}).encode()
            headers = headers_for(self._ticket, self._record, decoder)
            self._admission.start_task(
                call(decoder, b"POST", request.path.encode(), headers, body, DISCARD_TIMEOUT_S)
            )

    def _any_decoder(self) -> ReplicaClient | None:
        """Prefers another than the request's own, which may be why the prompt was not fetched."""
        ticket = self._ticket
        if others := ticket.other_replicas():
            return self._replicas.get(others[0].url, ticket.target.pool)
        url = ticket.lease and ticket.lease.replica  # A lease that still waits has none.
        return self._replicas.get(url, ticket.target.pool) if url else None
