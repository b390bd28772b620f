"""One try of a request on one replica: connect, send, and relay the answer."""

from __future__ import annotations

import math
from time import monotonic
from typing import TYPE_CHECKING

from msgspec import Struct, field

from capq.client.claims import Claim
from capq.frontend import errors
from capq.frontend.answers import Watcher, opens_with_refusal
from capq.frontend.endpoints import Api
from capq.frontend.errors import HttpError
from capq.frontend.held import HeldDownstream
from capq.frontend.http import HOP_BY_HOP, Head, Headers, end_to_end
from capq.frontend.origins import RANK_HEADER, Origin
from capq.frontend.retries import Failure
from capq.frontend.timer import Timer
from capq.frontend.upstream import Upstream
from capq.protocol.keys import key_of
from capq.protocol.messages import Outcome, Pin
from capq.protocol.structs import often_assigned

if TYPE_CHECKING:
    from capq.frontend.exchange import Exchange

_OURS = HOP_BY_HOP | {b"x-request-id", b"x-capq-replica", b"x-capq-queue-ms", b"x-accel-buffering"}
COPIED_BYTES = 128 << 10  # a larger body is sent in the pieces that it came in, and not copied again
_SERVED = Outcome.SERVED  # an enum's members are slow to look up
_FULL = (429, 503)
_GRPC_UNAVAILABLE = (b"grpc-status", b"14")


@often_assigned
class Attempt(Struct, eq=False):
    """An upstream connection calls the `upstream_*` methods."""

    _exchange: Exchange
    _claim: Claim
    _origin: Origin
    _timer: Timer
    _is_tunnel: bool
    is_sending: bool = False
    status: int = 0  # once the client has it. From then on the request stays with this replica
    watcher: Watcher = field(default_factory=Watcher)
    _upstream: Upstream | None = None
    _head: Head | None = None  # until the client has it
    _heard_at: float = 0.0
    _is_replica_slow: bool = False
    _seeks_token: bool = False
    _seeks_id: bool = False
    _may_have_run: bool = False  # on a pooled connection, before it was sent again

    def start(self) -> None:
        # A body that streams through cannot be sent again, so it takes no chance on an old socket.
        if self._exchange.upload.is_complete and (idle := self._origin.take_idle()):
            self._upstream, idle.listener = idle, self
            self._send(idle)
        else:
            self._connect()

    def stop(self) -> bool:
        """Says whether there was a connection to close."""
        upstream, self._upstream, self.is_sending = self._upstream, None, False
        if upstream:
            upstream.close()
        return upstream is not None

    def pause_answer(self, paused: bool) -> None:
        if self._upstream:
            self._upstream.pause_answer(paused)

    def check_timers(self, now: float) -> None:
        exchange, timer, total_s = self._exchange, self._timer, self._exchange.pool.total_timeout_s
        if self._heard_at > timer.started_at:
            timer.started_at = self._heard_at
            exchange.worker.active_replicas.add(self._claim.replica)
        if now - self._claim.granted_at >= (total_s or math.inf):
            exchange.fail(errors.timed_out("total", total_s))
        elif timer.has_run_out(now) and not exchange.is_client_slow:
            error = errors.timed_out(timer.name, timer.seconds)
            if timer.name == "connect":
                exchange.retry_or_fail(self._connect_failure, error)
            else:
                exchange.fail(
                    error, Outcome.FAILED if timer.name in ("first_byte", "gap") else Outcome.UNSPECIFIED
                )

    # Connect and send.

    @property
    def _connect_failure(self) -> Failure:
        return Failure.DIED if self._may_have_run else Failure.UNREACHABLE

    def _connect(self) -> None:
        upstream = self._upstream = self._origin.new_upstream()
        upstream.listener, self.is_sending = self, False
        self._timer.set("connect", self._exchange.pool.connect_timeout_s)
        upstream.connect(is_opaque=self._is_tunnel)

    def upstream_ready(self) -> None:
        assert self._upstream
        if not self._exchange.fail_if_late(monotonic()):
            self._send(self._upstream)

    def _send(self, upstream: Upstream) -> None:
        exchange, origin = self._exchange, self._origin
        request, upload = exchange.request, exchange.upload
        headers = [*origin.forwarded(request), (b"x-request-id", exchange.id)]
        if origin.info.ranks > 1:
            headers.append((RANK_HEADER, b"%d" % self._claim.rank))
        if exchange.record:
            headers += exchange.record.headers_for_replica()
        self.is_sending = True
        if exchange.is_client_slow:
            upstream.pause_answer(True)
        self._time_upload()
        chunks, is_complete, length = upload.chunks, upload.is_complete, upload.held_bytes
        if is_complete and length < COPIED_BYTES:
            return upstream.begin(request, headers, length, b"".join(chunks), True)
        if not is_complete:
            exchange.client.resume_upload()
            upload.drop()
        upstream.begin(request, headers, length if is_complete else upload.length, b"", False)
        for number, chunk in enumerate(chunks, 1):
            upstream.write(chunk, is_complete and number == len(chunks))
        return None

    def forward_upload(self) -> None:
        assert self._upstream
        self._upstream.write(self._exchange.upload.take(), self._exchange.upload.is_complete)
        self._time_upload()

    def upstream_busy(self, busy: bool) -> None:
        client = self._exchange.client
        if not self._exchange.upload.is_complete:
            self._is_replica_slow = busy
            (client.pause_upload if busy else client.resume_upload)()
            self._time_upload()

    def _time_upload(self) -> None:
        """Runs the timer of whichever side is being waited for."""
        exchange = self._exchange
        if self._is_tunnel:
            self._timer.set("tunnel", exchange.pool.tunnel_timeout_s)
        elif self.status:
            self._timer.started_at = monotonic()
        elif exchange.upload.is_complete or self._is_replica_slow:
            self._timer.set("first_byte", exchange.pool.first_byte_timeout_s)
        else:
            self._timer.set("body", exchange.worker.settings.timeouts.body)

    # Relay.

    def upstream_head(self, status: int, headers: Headers, fields: dict[bytes, bytes], sized: bool) -> None:
        exchange, watcher = self._exchange, self.watcher
        if status < 300:
            watcher.begin(exchange.endpoint.api, fields)
            self._seeks_token, self._seeks_id = watcher.is_stream, exchange.endpoint.stores and status == 200
        elif status in _FULL and exchange.retry(Failure.REFUSED, self._error(f"it answered {status}")):
            return
        else:
            watcher.begin(Api.OTHER, fields)
        if not _OURS.isdisjoint(fields):
            headers = end_to_end(headers, fields, _OURS)
        queue_ms = b"%d" % (exchange.queued_s * 1000)
        headers += (self._origin.label, (b"x-capq-queue-ms", queue_ms), (b"x-request-id", exchange.id))
        if watcher.is_stream or b"x-accel-buffering" in fields:
            headers.append((b"x-accel-buffering", fields.get(b"x-accel-buffering", b"no")))
        self._head = Head(status, headers, sized)

    def upstream_data(self, data: bytes) -> None:
        """The hot path: once for each streamed event."""
        if (head := self._head) and not self._commit(head, data):
            return
        if self._seeks_token or self._seeks_id:
            self._search(data)
        self._heard_at = monotonic()
        self.watcher.feed(data)
        self._exchange.client.send(head, data, False)

    def upstream_end(self, data: bytes, trailers: Headers | None = None) -> None:
        exchange, watcher, head, self._upstream = self._exchange, self.watcher, self._head, None
        if head:
            if watcher.is_stream and self._moves_on(data):
                return
            self.status = head.status
        if self._seeks_token or self._seeks_id:
            self._search(data)
        watcher.feed(data)
        if watcher.is_stream and watcher.is_cut():
            exchange.client.send(head, data, False)
            exchange.fail(self._error("its stream ended before the answer did"), Outcome.FAILED)
        else:
            exchange.client.send(head, data, True, trailers)  # first, so that it waits for no bookkeeping
            exchange.finish(self.status, self._outcome(head.headers if head and not trailers else trailers))

    def upstream_lost(self, cause: str) -> None:
        upstream, self._upstream = self._upstream, None
        assert upstream
        if not upstream.is_connected:
            self._exchange.retry_or_fail(self._connect_failure, self._error(cause))
        elif upstream.is_reused and not upstream.has_answered and _is_stale(upstream):
            self._may_have_run = not upstream.is_undelivered
            self._connect()
        else:
            self._exchange.retry_or_fail(Failure.DIED, self._error(cause))

    def _commit(self, head: Head, data: bytes) -> bool:
        """Says whether the head goes to the client now. An engine's 200 may come before it admits."""
        exchange = self._exchange
        if not data and exchange.endpoint.generates and not self._is_tunnel:
            return False
        if self.watcher.is_stream and self._moves_on(data):
            return False
        self._head, self.status = None, head.status
        exchange.upload.drop()
        if not self._is_tunnel:
            self._timer.set("gap", exchange.pool.gap_timeout_s)
        return True

    def _moves_on(self, opening: bytes) -> bool:
        """To another replica, since this stream opens with a refusal."""
        is_refusal = opens_with_refusal(opening)
        return is_refusal and self._exchange.retry(Failure.REFUSED, self._error("it is overloaded"))

    def _search(self, data: bytes) -> None:
        exchange = self._exchange
        if self._seeks_token and self.watcher.has_first_token(data):
            self._seeks_token = False
            exchange.first_token(self._claim, monotonic())
        if self._seeks_id and (response_id := self.watcher.response_id(data)) is not None:
            self._seeks_id = False
            if response_id:
                held = exchange.client = HeldDownstream(exchange.client)
                exchange.worker.driver.pin(Pin(key_of(response_id), self._claim.replica), held.let_go)

    def _outcome(self, last_headers: Headers | None) -> Outcome:
        status, exchange = self.status, self._exchange
        if self._is_tunnel and last_headers and _GRPC_UNAVAILABLE in last_headers:
            return Outcome.REFUSED
        if status < 400:
            return self.watcher.outcome() if self.watcher.is_stream else _SERVED
        if status in _FULL:
            return Outcome.REFUSED
        # llama.cpp answers a malformed body with 500.
        is_malformed = exchange.endpoint.generates and not exchange.is_well_formed
        return Outcome.FAILED if status >= 500 and status != 501 and not is_malformed else Outcome.UNSPECIFIED

    def _error(self, cause: str) -> HttpError:
        return errors.replica_failed(self._claim.replica, cause)


def _is_stale(upstream: Upstream) -> bool:
    """Says whether the replica closed an idle connection just as it was reused."""
    return upstream.is_undelivered or upstream.was_reset_at_once
