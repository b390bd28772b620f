"""Holds a token for work that goes on after its request was answered, such as a background response."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from time import monotonic

from capq.apis.dialect import UNDECODABLE, Answer, Dialect
from capq.apis.http import Headers
from capq.frontend.upstream.calls import call
from capq.frontend.upstream.replicas import ReplicaClient
from capq.protocol.messages import Outcome
from capq.session.driver import SessionDriver
from capq.session.leases import Lease

FIRST_POLL_S, MAX_POLL_S = 0.1, 1.0
POLL_TIMEOUT_S = 10.0
MAX_FAILED_POLLS = 3  # In a row. The replica has then died, or has lost the work.

_BUSY = (429, 503)


async def hold_until_done(
    driver: SessionDriver,
    lease: Lease,
    replica: ReplicaClient,
    dialect: Dialect,
    target: bytes,
    headers: Headers,
    max_s: float,
) -> None:
    """Asks the replica at `target` until the work has ended, and then releases the lease with its usage."""
    lease.listener = lambda _: None  # Its request has ended, so there is nothing left to cut.
    answer, outcome = Answer(goes_on=True), Outcome.UNSPECIFIED
    pause_s, failed_polls, give_up_at = FIRST_POLL_S, 0, monotonic() + max_s
    try:
        while answer.goes_on and failed_polls < MAX_FAILED_POLLS and monotonic() < give_up_at:
            await asyncio.sleep(pause_s)
            pause_s, failed_polls = min(2 * pause_s, MAX_POLL_S), failed_polls + 1
            reply = await call(replica, b"GET", target, headers, b"", POLL_TIMEOUT_S)
            if reply.status in _BUSY:
                failed_polls = 0
            elif reply.status == 200:
                with suppress(*UNDECODABLE):
                    document = dialect.decode(reply.body)
                    answer, failed_polls = Answer(), 0
                    dialect.read(document, answer)
        if not (answer.goes_on or answer.error_status):
            outcome = Outcome.SERVED
    finally:
        driver.release(lease, outcome, answer.usage)
