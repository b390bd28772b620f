"""Sends a request to a prefill replica, which computes its prompt."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from time import monotonic
from urllib.parse import urlsplit

from capq.apis.dialect import ERROR_BODIES, UNDECODABLE, Answer, Dialect
from capq.apis.editing import Edit
from capq.apis.errors import HttpError
from capq.apis.http import BUSY, Headers, Request
from capq.engines.engine import UNEXPECTED_ANSWER, Prefiller
from capq.frontend.upstream.calls import Call, Reply
from capq.frontend.upstream.replicas import ReplicaClient
from capq.protocol.messages import NO_USAGE, Outcome, PoolRoute, Remarks, ReplicaState
from capq.session.driver import SessionDriver
from capq.session.leases import Lease


class PrefillLeg:
    """One request to a prefill replica. It releases its own lease as soon as that replica has answered."""

    def __init__(self, driver: SessionDriver, lease: Lease, replica: ReplicaClient, dialect: Dialect) -> None:
        assert replica.engine.handover
        self.lease = lease
        self.outcome = Outcome.UNSPECIFIED
        self.cached_tokens = 0
        self.rejection: HttpError | None = None  # The replica has found fault with the request itself.
        self.is_simultaneous = replica.engine.handover.is_simultaneous
        self._handover = replica.engine.handover
        self._driver = driver
        self._replica = replica
        self._dialect = dialect
        self._call: Call | None = None

    @property
    def has_failed(self) -> bool:
        return self.outcome not in (Outcome.UNSPECIFIED, Outcome.SERVED)

    async def run(self, request: Request, route: str, headers: Headers, body: bytes) -> dict[str, object]:
        """Starts the prefill, and gives the fields for the decode request. They are none if it has failed."""
        info = self._replica.info
        host = urlsplit(info.url).hostname or ""
        prefiller = Prefiller(host, info.bootstrap_port, self.lease.rank or 0, info.ranks)
        fields = self._handover.prefill_fields(route, prefiller)
        added = {name: value for name, value in fields.items() if value is not None}
        body = Edit(dropped=tuple(fields.keys() - added.keys()), added=added).apply(body)
        self._call = Call(self._replica, b"POST", request.target, headers, body)
        reply = self._call.reply
        reply.add_done_callback(lambda _: self._replied(reply.result()))
        if self.is_simultaneous:
            return self._handover.decode_fields(added, b"")
        try:
            return self._handover.decode_fields(added, (await asyncio.shield(reply)).body)
        except UNEXPECTED_ANSWER:
            return {}

    def check_timers(self, pool: PoolRoute, now: float) -> None:
        """Gives up a replica that is down or too slow."""
        info = self._driver.session.routes.replicas.get(self.lease.replica)
        age_s = now - self.lease.granted_at
        is_sent = self._call and self._call.is_sent
        if age_s >= (pool.first_byte_timeout_s if is_sent else pool.connect_timeout_s):
            self.stop(Outcome.FAILED if is_sent else Outcome.UNREACHABLE)
        elif info and info.state is ReplicaState.DOWN:
            self.stop(Outcome.FAILED)

    def stop(self, outcome: Outcome = Outcome.UNSPECIFIED) -> None:
        """Closes its connection, which makes the engine free the prompt's blocks."""
        if self._call and not self._call.reply.done():
            self._call.close()
            self.outcome = outcome
            self._driver.release_soon(self.lease, outcome, NO_USAGE, Remarks())

    def _replied(self, reply: Reply) -> None:
        if self.lease.released:
            return
        answer, dialect = Answer(), self._dialect if reply.status == 200 else ERROR_BODIES
        with suppress(*UNDECODABLE):
            dialect.read(dialect.decode(reply.body), answer)
        is_leaving = self._replica.engine.is_leaving(reply.status, answer.error_message)
        if reply.status == 200:
            self.outcome, self.cached_tokens = Outcome.SERVED, answer.usage.cached_tokens
            self._driver.first_token(self.lease, monotonic())
        elif reply.status in BUSY or is_leaving:
            self.outcome = Outcome.REFUSED
        elif 400 <= reply.status < 500:
            cause = answer.error_message or f"replica {self.lease.replica} rejected the request"
            self.rejection = HttpError(reply.status, "prefill_rejected", cause)
        else:
            self.outcome = reply.failure.outcome if reply.failure else Outcome.FAILED
        is_in_doubt = self.outcome is Outcome.FAILED and reply.status >= 500
        remarks = Remarks(is_in_doubt=is_in_doubt, is_leaving=is_leaving)
        self._driver.release_soon(self.lease, self.outcome, answer.usage, remarks)
