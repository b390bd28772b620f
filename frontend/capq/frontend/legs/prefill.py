"""Sends a request to a prefill replica, which computes its prompt."""

from __future__ import annotations

import asyncio
import logging
from contextlib import suppress
from time import monotonic
from urllib.parse import urlsplit

from capq.apis.errors import HttpError
from capq.apis.http import Head, Headers
from capq.engines.engine import UNEXPECTED_ANSWER, Prefiller
from capq.frontend.legs.leg import Leg, Patience
from capq.frontend.legs.render import Outgoing, add_fields
from capq.frontend.legs.verdicts import LegResult
from capq.frontend.retry import Failure
from capq.frontend.upstream.calls import MAX_REPLY_BYTES
from capq.frontend.upstream.replicas import ReplicaClient
from capq.protocol.enums import Outcome, ReplicaState
from capq.protocol.messages import Remarks
from capq.session.driver import SessionDriver
from capq.session.leases import OwnLease

log = logging.getLogger(__name__)


class Prefill:
    """A leg to a prefill replica, and that leg's sink. It releases its own lease when the leg ends."""

    def __init__(
        self,
        driver: SessionDriver,
        lease: OwnLease,
        replica: ReplicaClient,
        outgoing: Outgoing,
        patience: Patience,
    ) -> None:
        assert replica.engine.handover
        self.lease = lease
        self.outcome = Outcome.UNSPECIFIED
        self.cached_tokens = 0
        self.rejection: HttpError | None = None  # The replica has found fault with the request itself.
        self.style = replica.engine.handover
        self._driver = driver
        self._answer = bytearray()
        self._failure: Failure | None = None
        self._ended = asyncio.Event()
        info = replica.info
        prefiller = Prefiller(
            urlsplit(info.url).hostname or "", info.bootstrap_port, lease.rank or 0, info.ranks
        )
        self._fields = self.style.prefill_fields(outgoing.route, prefiller)
        add_fields(outgoing, self._fields)
        self.leg = Leg(replica, outgoing, patience, self, self)

    @property
    def has_failed(self) -> bool:
        return self.outcome not in (Outcome.UNSPECIFIED, Outcome.SERVED)

    async def run(self) -> dict[str, object]:
        """Starts the leg, and gives the fields for the decode request. They are none if it has failed."""
        self.leg.start(may_reuse=False, is_client_slow=False)
        if not self.style.is_simultaneous:
            await self._ended.wait()
        return self._decode_fields()

    def _decode_fields(self) -> dict[str, object]:
        added = {name: value for name, value in self._fields.items() if value is not None}
        with suppress(*UNEXPECTED_ANSWER):
            return self.style.decode_fields(added, bytes(self._answer))
        return {}

    def check_timers(self, now: float, *, has_other_way: bool) -> None:
        """Gives up a replica that is down or too slow. A stall is a guess, so that needs another way."""
        info = self._driver.session.routes.replicas.get(self.lease.replica)
        is_down = info and (info.state is ReplicaState.DOWN or self.lease.rank in info.stalled_ranks)
        if info and is_down and (has_other_way or not info.stalled_ranks):
            self.stop(Outcome.FAILED)
        elif not self._ended.is_set():
            self.leg.check_timers(now)

    def stop(self, outcome: Outcome = Outcome.UNSPECIFIED) -> None:
        """Closes its connection, which makes the engine free the prompt's blocks."""
        self.leg_ended(LegResult(0, outcome))

    def leg_ended(self, result: LegResult) -> None:
        if self._ended.is_set():
            return
        self._ended.set()
        self.leg.stop()
        is_leaving, usage = self._failure is Failure.LEAVING, self.leg.usage()
        self.outcome = Outcome.REFUSED if is_leaving else result.outcome
        if self.outcome is Outcome.SERVED and not self._decode_fields():
            # The prompt will be computed again. A few such failures in a row eject the replica.
            self.outcome = Outcome.FAILED
            log.warning(
                "Prefill replica %s handed no prompt over; start it with vLLM's NixlConnector",
                self.lease.replica,
            )
        if self.outcome is Outcome.SERVED:
            self.cached_tokens = usage.cached_tokens
            self._driver.first_token(self.lease, monotonic())
        elif self.outcome is Outcome.UNSPECIFIED and 400 <= self.leg.status < 500:
            cause = (
                self.leg.reader.answer.error_message or f"replica {self.lease.replica} rejected the request"
            )
            self.rejection = HttpError(result.status, "prefill_rejected", cause)
        is_in_doubt = self.outcome is Outcome.FAILED and self.leg.status >= 500
        self._driver.release_soon(self.lease, self.outcome, usage, Remarks(False, is_in_doubt, is_leaving))

    def leg_opening(self, head: Head, failure: Failure | None) -> bool:
        self._failure = failure
        return True

    def data(self, data: bytes) -> None:
        self._answer += data[: MAX_REPLY_BYTES - len(self._answer)]

    def end(self, data: bytes, trailers: Headers | None = None) -> None:
        self.data(data)

    def _ignore(self, *_: object) -> None:
        """Takes the news that is of use only where a client waits for the answer."""

    start = abort = leg_sent = leg_paces_upload = leg_first_token = leg_stores = _ignore
