"""Has a prefill replica compute a prompt, for the decode replica to fetch."""

from __future__ import annotations

import asyncio
from time import monotonic
from urllib.parse import urlsplit

from capq.apis.editing import Edit
from capq.apis.http import Headers, Request
from capq.engines.engine import UNEXPECTED_ANSWER, Prefiller
from capq.frontend.upstream.calls import NO_REPLY, Reply, call
from capq.frontend.upstream.replicas import ReplicaClient
from capq.protocol.messages import NO_USAGE, Outcome, Remarks
from capq.session.driver import SessionDriver
from capq.session.leases import Lease

_FULL = (429, 503)


class PrefillLeg:
    """One request to a prefill replica. It releases its own lease as soon as that replica has answered."""

    def __init__(self, driver: SessionDriver, lease: Lease, replica: ReplicaClient, route: str) -> None:
        assert replica.engine.handover
        self.lease = lease
        self.outcome = Outcome.UNSPECIFIED
        self.is_simultaneous = replica.engine.handover.is_simultaneous
        self._handover = replica.engine.handover
        self._driver = driver
        self._replica = replica
        info = replica.info
        host = urlsplit(info.url).hostname or ""
        self._fields = self._handover.prefill_fields(
            route, Prefiller(host, info.bootstrap_port, lease.rank or 0, info.ranks)
        )
        self._call: asyncio.Task[Reply] | None = None

    @property
    def has_failed(self) -> bool:
        return self.outcome not in (Outcome.UNSPECIFIED, Outcome.SERVED)

    async def run(
        self, request: Request, headers: Headers, body: bytes, timeout_s: float
    ) -> dict[str, object]:
        """Starts the prefill, and gives the fields for the decode request. They are none if it has failed."""
        added = {name: value for name, value in self._fields.items() if value is not None}
        body = Edit(dropped=tuple(self._fields.keys() - added.keys()), added=added).apply(body)
        self._call = asyncio.ensure_future(
            call(self._replica, b"POST", request.target, headers, body, timeout_s)
        )
        self._call.add_done_callback(self._ended)
        if self.is_simultaneous:
            return self._handover.decode_fields(added, b"")
        await asyncio.wait([self._call])
        try:
            return (
                {}
                if self._call.cancelled()
                else self._handover.decode_fields(added, self._call.result().body)
            )
        except UNEXPECTED_ANSWER:
            return {}

    def stop(self, outcome: Outcome = Outcome.UNSPECIFIED) -> None:
        """Closes its connection, which makes the engine free the prompt's blocks."""
        if not self.lease.released and not (self._call and self._call.done()):
            self.outcome = outcome
            if self._call:
                self._call.cancel()
            else:
                self._driver.release(self.lease, outcome)

    def _ended(self, task: asyncio.Task[Reply]) -> None:
        reply = NO_REPLY if task.cancelled() else task.result()
        if reply.status == 200:
            self.outcome = Outcome.SERVED
            self._driver.first_token(self.lease, monotonic())
        elif reply.failure:
            self.outcome = reply.failure.outcome
        elif not task.cancelled() and not 0 < reply.status < 500:
            self.outcome = Outcome.FAILED
        if reply.status in _FULL:
            self.outcome = Outcome.REFUSED
        leaving = self._replica.engine.leaving_errors
        is_leaving = reply.status >= 500 and any(words.encode() in reply.body for words in leaving)
        remarks = Remarks(is_in_doubt=reply.status >= 500, is_leaving=is_leaving)
        self._driver.release_soon(self.lease, self.outcome, NO_USAGE, remarks)
