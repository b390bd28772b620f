"""Holds a slot for work that goes on after its request was answered, such as a background response."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from time import monotonic
from urllib.parse import quote

from capq.admission.admission import Admission
from capq.admission.request import ClientRequest
from capq.admission.ticket import Ticket
from capq.apis.answer import Answer
from capq.apis.dialect import UNDECODABLE, Dialect
from capq.apis.http import BUSY, Headers, without
from capq.frontend.legs.bill import PoolPace, unseen_tokens
from capq.frontend.legs.leg import Leg
from capq.frontend.legs.render import headers_for
from capq.frontend.telemetry.records import Record
from capq.frontend.upstream import providers
from capq.frontend.upstream.calls import call
from capq.frontend.upstream.replicas import ReplicaClient
from capq.protocol.enums import Outcome
from capq.session.driver import SessionDriver
from capq.session.leases import OwnLease

FIRST_POLL_S, MAX_POLL_S = 0.1, 1.0
POLL_TIMEOUT_S = 10.0
MAX_FAILED_POLLS = 3  # In a row. The replica has then died, or has lost the work.

_NOT_FOR_POLLS = (b"content-type", b"content-encoding", b"accept-encoding")


def work_that_goes_on(request: ClientRequest, leg: Leg) -> str:
    """Gives the id of work that closing the leg would not stop, if there is any."""
    if not (request.endpoint.dialect.stores_answers and leg.status):
        return ""
    answer = leg.reader.catch_up()
    is_unfinished = answer.promises_end and not answer.has_ended
    return answer.id if answer.goes_on or (is_unfinished and request.runs_in_background) else ""


def hold_slot(
    admission: Admission,
    ticket: Ticket,
    lease: OwnLease,
    record: Record,
    replica: ReplicaClient,
    answer_id: str,
    pace: PoolPace,
) -> None:
    """Leaves a lease to a task that waits for the end of the work that its request has started."""
    endpoint, pool = ticket.request.endpoint, ticket.target.pool
    path = ticket.request.head.path.removesuffix(b"/")
    if endpoint.stored_id:
        path = path.partition(b"/" + endpoint.stored_id.encode())[0]
    if replica.is_provider:
        path = providers.path_at(replica.info.url, "/v1/responses", "")
    target = b"%b/%b" % (path, quote(answer_id).encode())
    headers = without(headers_for(ticket, record, replica), _NOT_FOR_POLLS)
    max_s = pool.total_timeout_s or pool.first_byte_timeout_s
    admission.start_task(
        _poll(admission.driver, lease, replica, endpoint.dialect, target, headers, max_s, pace)
    )


async def _poll(
    driver: SessionDriver,
    lease: OwnLease,
    replica: ReplicaClient,
    dialect: Dialect,
    target: bytes,
    headers: Headers,
    max_s: float,
    pace: PoolPace,
) -> None:
    """Asks the replica at `target` until the work has ended, and then releases the lease with its usage."""
    lease.listener = lambda _: None  # Its request has ended, so there is nothing left to cut.
    answer, outcome = Answer(), Outcome.UNSPECIFIED
    answer.goes_on = True
    pause_s, failed_polls, give_up_at = FIRST_POLL_S, 0, monotonic() + max_s
    try:
        while answer.goes_on and failed_polls < MAX_FAILED_POLLS and monotonic() < give_up_at:
            await asyncio.sleep(pause_s)
            pause_s, failed_polls = min(2 * pause_s, MAX_POLL_S), failed_polls + 1
            reply = await call(replica, b"GET", target, headers, b"", POLL_TIMEOUT_S)
            if reply.status in BUSY:
                failed_polls = 0
            elif reply.status == 200:
                with suppress(*UNDECODABLE):
                    document = dialect.decode(reply.body)
                    answer, failed_polls = Answer(), 0
                    dialect.read(document, answer)
        if not (answer.goes_on or answer.error_status):
            outcome = Outcome.SERVED
    finally:
        usage, acquire = answer.usage, lease.acquire
        if acquire.generates and not usage.output_tokens:  # A cancelled job has no counts.
            unseen = unseen_tokens(pace, monotonic() - lease.granted_at, acquire, replica.info.context_length)
            usage = usage._replace(output_tokens=unseen)
        driver.release(lease, outcome, usage)
