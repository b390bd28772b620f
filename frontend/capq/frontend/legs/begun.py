"""An answer of which the client has a part. From here on it can only be finished, resumed or broken off."""

from __future__ import annotations

import asyncio
from time import monotonic

from msgspec.structs import replace

from capq.admission.admission import Admission
from capq.admission.request import ClientRequest
from capq.admission.ticket import Ticket
from capq.apis import grpc
from capq.apis.dialect import Dialect
from capq.apis.errors import HttpError
from capq.frontend.downstream.interface import Sink
from capq.frontend.filters.translated import Translated
from capq.frontend.legs import render
from capq.frontend.legs.leg import Leg
from capq.frontend.resuming.plan import CannotResume, Way
from capq.frontend.resuming.resumer import Resumer
from capq.frontend.resuming.splice import Splice
from capq.frontend.telemetry.records import Record
from capq.frontend.upstream.replicas import ReplicaClients
from capq.protocol.enums import Outcome
from capq.protocol.messages import NO_USAGE, Remarks, Usage


class Begun:
    """The progress of a request whose client has an answer's head."""

    def __init__(
        self, ticket: Ticket, leg: Leg, request: ClientRequest, translated: Translated | None
    ) -> None:
        """If the answer is `translated`, `request` is the chat that was sent, and it is resumed as that."""
        self.request = request
        self.translated = translated
        self.reader = leg.reader
        self.splice: Splice | None = None  # Of the leg that is resuming it.
        self.has_moved = False
        self._replica = leg.replica
        self._ticket = ticket
        self._resumer: Resumer | None = None
        self._has_failed_rehearsal = False

    @property
    def resumer(self) -> Resumer:
        """What resumes the stream. It is made on first use, since a short one that ends well needs none."""
        if self._resumer is None:
            self._ticket.keep_to_model()
            self._resumer = Resumer(self.request, self._ticket.target.pool, self.reader, self._replica)
        return self._resumer

    @property
    def may_be_moved(self) -> bool:
        """Whether a rehearsal could succeed now."""
        return not self._has_failed_rehearsal and self.resumer.sure_way() is not None

    def move(self) -> None:
        """Notes that it has left its replica, whose last words the client will now never get."""
        self.has_moved = True
        self.reader.take_own_error()

    def usage(self) -> Usage:
        """Gives the usage of the whole answer, over all its legs."""
        return (self.splice and self.splice.usage) or self.resumer.usage_so_far()

    def break_off(self, sink: Sink, error: HttpError, dialect: Dialect) -> None:
        """Tells the client of an error, in whatever way it can still be told."""
        if dialect is grpc.GRPC:
            sink.end(b"", grpc.error_trailers(error))
        elif own_error := self.reader.take_own_error():
            (self.translated or sink).end(own_error)
        elif self.translated:
            self.translated.fail(error)
        else:
            sink.data(self.reader.error_frame(error, dialect))
            sink.abort()

    async def rehearse(self, admission: Admission, replicas: ReplicaClients, record: Record) -> bool:
        """Plans the resume on another replica, and says whether it would leave nothing to chance.

        A stream does so before it leaves a replica that would have finished it. It holds a second slot
        meanwhile, since a plan may need the engine to run the prompt.
        """
        driver, ticket, resumer, changed = admission.driver, self._ticket, self.resumer, asyncio.Event()
        if not (target := ticket.next_target(resumer.suits)):
            return False
        lease = None
        try:
            acquire = replace(ticket.acquire_elsewhere(target, resumer.suits), splits=False, waited_s=0.0)
            lease = driver.acquire(acquire, lambda _: changed.set(), monotonic())
            await changed.wait()
            replica = replicas.get(lease.replica, target.pool) if lease.replica else None
            if not replica or replica.is_provider or resumer.obstacle():
                return False
            routes, request = driver.session.routes, self.request
            outgoing = render.draft(routes, request, ticket, record, target, replica, lease.rank)
            outgoing = await render.with_edit(admission, request, outgoing)
            plan = await render.add_progress(outgoing, resumer, replica)
            self._has_failed_rehearsal = plan.way is Way.REPLAY or plan.attempt > 0
            if plan.way is Way.BEGIN_AGAIN:  # That plan has asked the replica nothing.
                self._has_failed_rehearsal = not await render.has_route(outgoing, resumer, replica)
        except (CannotResume, HttpError):
            self._has_failed_rehearsal = True
            return False
        finally:
            if lease:
                driver.release_soon(lease, Outcome.UNSPECIFIED, NO_USAGE, Remarks(continues=True))
        is_proven = (plan.way is Way.BEGIN_AGAIN or plan.kept_tokens > 0) and not self._has_failed_rehearsal
        return is_proven and resumer.is_still_sure(plan)
