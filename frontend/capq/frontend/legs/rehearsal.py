"""Finds out whether a stream can be resumed, before it leaves a replica that would have finished it."""

from __future__ import annotations

import asyncio
from time import monotonic

from msgspec.structs import replace

from capq.admission.admission import Admission
from capq.admission.ticket import Ticket
from capq.frontend.legs import render
from capq.frontend.resuming.plan import CannotResume, Way
from capq.frontend.resuming.resumer import Resumer
from capq.frontend.telemetry.records import Record
from capq.frontend.upstream.replicas import ReplicaClients
from capq.protocol.messages import NO_USAGE, Outcome, Remarks
from capq.session.leases import Lease


async def rehearse(
    admission: Admission, replicas: ReplicaClients, ticket: Ticket, record: Record, resumer: Resumer
) -> Way | None:
    """Plans the resume on another replica, and gives the way that it would take. None says that none would.

    It holds a slot there meanwhile, since a plan may need the engine to run the prompt.
    """
    driver, changed = admission.driver, asyncio.Event()
    if not (target := ticket.next_target(resumer.suits)):
        return None

    def listen(lease: Lease) -> None:
        changed.set()

    acquire = replace(ticket.acquire_elsewhere(target, resumer.suits), splits=False, waited_s=0.0)
    lease = driver.acquire(acquire, listen, monotonic())
    try:
        await changed.wait()
        if not (replica := replicas.get(lease.replica, target.pool) if lease.replica else None):
            return None
        outgoing = render.draft(driver.session.routes, ticket, record, target, replica, lease.rank)
        outgoing = await render.with_edit(admission, ticket.request, outgoing)
        return (await render.with_progress(outgoing, resumer, replica))[1].way
    except CannotResume:
        return None
    finally:
        driver.release_soon(lease, Outcome.UNSPECIFIED, NO_USAGE, Remarks(continues=True))
