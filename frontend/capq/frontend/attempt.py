"""One try of a request on one replica: connect, send, and relay the answer."""

from __future__ import annotations

import math
from time import monotonic
from typing import TYPE_CHECKING

from capq.client.claims import Claim
from capq.frontend import errors
from capq.frontend.answers import Watcher
from capq.frontend.endpoints import Api
from capq.frontend.errors import HttpError
from capq.frontend.held import HeldDownstream
from capq.frontend.http import HOP_BY_HOP, Head, Headers, hop_by_hop
from capq.frontend.origins import RANK_HEADER, Origin
from capq.frontend.retries import Failure
from capq.frontend.upstream import Outgoing, Upstream
from capq.protocol.keys import key_of
from capq.protocol.messages import Outcome, Pin

if TYPE_CHECKING:
    from capq.frontend.exchange import Exchange

_OURS = HOP_BY_HOP | {b"x-request-id", b"x-capq-replica", b"x-capq-queue-ms", b"x-accel-buffering"}
COPIED_BYTES = 128 << 10  # a larger body is sent in the pieces that it came in, and not copied again
_FULL = (429, 503)
_GRPC_UNAVAILABLE = (b"grpc-status", b"14")


class Attempt:
    """An upstream connection calls the `upstream_*` methods."""

    watcher: Watcher  # once the answer's head has come

    def __init__(self, exchange: Exchange, claim: Claim, origin: Origin) -> None:
        self.status = 0  # once the client has it. From then on the request stays with this replica
        self.is_sending = False
        self._exchange = exchange
        self._claim = claim
        self._origin = origin
        self._timer = exchange.timer
        self._awaits_response_id = exchange.endpoint.api is Api.RESPONSES
        self._upstream: Upstream | None = None
        self._head: Head | None = None  # until the client has it
        self._is_replica_slow = False
        self._is_tunnel = exchange.request.is_websocket or origin.speaks_http2

    def start(self) -> None:
        # A body that streams through cannot be sent again, so it takes no chance on an old socket.
        self._connect(self._origin.take_idle() if self._exchange.upload.is_complete else None)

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
        if now - self._claim.granted_at >= (total_s or math.inf):
            exchange.fail(errors.timed_out("total", total_s))
        elif timer.has_run_out(now) and not exchange.is_client_slow:
            error = errors.timed_out(timer.name, timer.seconds)
            if timer.name == "connect":
                exchange.retry_or_fail(Failure.UNREACHABLE, error)
            else:
                exchange.fail(
                    error, Outcome.FAILED if timer.name in ("first_byte", "gap") else Outcome.UNSPECIFIED
                )

    # Connect and send.

    def _connect(self, idle: Upstream | None) -> None:
        upstream = self._upstream = idle or self._origin.new_upstream()
        upstream.listener, self.is_sending = self, False
        if idle:
            self.upstream_ready()
        else:
            self._timer.set("connect", self._exchange.pool.connect_timeout_s)
            upstream.connect(is_opaque=self._is_tunnel)

    def upstream_ready(self) -> None:
        exchange, upload, upstream = self._exchange, self._exchange.upload, self._upstream
        assert upstream
        if not upstream.is_reused and exchange.fail_if_late(monotonic()):  # connecting took time
            return None
        extra = [(b"x-request-id", exchange.id)]
        if self._origin.info.ranks > 1:
            extra.append((RANK_HEADER, b"%d" % self._claim.rank))
        if exchange.record:
            extra += exchange.record.headers_for_replica()
        self.is_sending = True
        if exchange.is_client_slow:
            upstream.pause_answer(True)
        self._time_upload()
        outgoing = Outgoing(
            exchange.request, extra, upload.held_bytes if upload.is_complete else upload.length
        )
        if upload.is_complete and upload.held_bytes < COPIED_BYTES:
            return upstream.begin(outgoing, upload.peek(), True)
        chunks = upload.chunks
        if not upload.is_complete:
            exchange.client.resume_upload()
            upload.drop()
        upstream.begin(outgoing, b"", False)
        for number, chunk in enumerate(chunks, 1):
            upstream.write(chunk, upload.is_complete and number == len(chunks))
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
        exchange = self._exchange
        if status in _FULL and exchange.retry(Failure.REFUSED, self._error(f"it answered {status}")):
            return
        self.watcher = Watcher(exchange.endpoint.api if status < 300 else Api.OTHER, fields)
        if not _OURS.isdisjoint(fields):
            dropped = hop_by_hop(headers, fields, _OURS)
            headers = [header for header in headers if header[0] not in dropped]
        queue_ms = b"%d" % (exchange.queued_s * 1000)
        headers += (self._origin.label, (b"x-capq-queue-ms", queue_ms), (b"x-request-id", exchange.id))
        if self.watcher.is_stream or b"x-accel-buffering" in fields:
            headers.append((b"x-accel-buffering", fields.get(b"x-accel-buffering", b"no")))
        self._head = Head(status, headers, sized)

    def upstream_data(self, data: bytes, end: bool, trailers: Headers | None = None) -> None:
        """The hot path: once for each streamed event."""
        exchange, watcher, head = self._exchange, self.watcher, self._head
        if end:
            self._upstream = None
        if head and not self._commit(head, data, end):
            return
        now = self._timer.started_at = monotonic()
        if not watcher.has_token and watcher.finds_first_token(data) and self.status < 300:
            exchange.first_token(self._claim, now)
        if self._awaits_response_id and self.status == 200:
            self._pin_response(watcher.find_response_id(data))
        watcher.feed(data)
        if not end:
            exchange.worker.active_replicas.add(self._claim.replica)
            exchange.client.send(head, data, False)
        elif watcher.is_stream and watcher.is_cut():
            exchange.client.send(head, data, False)
            exchange.fail(self._error("its stream ended before the answer did"), Outcome.FAILED)
        else:
            exchange.finish(self.status, self._outcome(head.headers if head and not trailers else trailers))
            exchange.client.send(head, data, True, trailers)

    def upstream_lost(self, cause: str) -> None:
        upstream, self._upstream = self._upstream, None
        assert upstream
        if not upstream.is_connected:
            self._exchange.retry_or_fail(Failure.UNREACHABLE, self._error(cause))
        elif upstream.is_reused and not upstream.has_answered:
            self._connect(None)  # it closed an idle connection just as we used it
        else:
            self._exchange.retry_or_fail(Failure.DIED, self._error(cause))

    def _commit(self, head: Head, data: bytes, end: bool) -> bool:
        """Says whether the head goes to the client now. An engine's 200 may come before it admits."""
        exchange = self._exchange
        if not data and not end and exchange.endpoint.generates and not self._is_tunnel:
            return False
        is_refusal = self.watcher.is_stream and self.watcher.opens_with_refusal(data)
        if is_refusal and exchange.retry(Failure.REFUSED, self._error("it is overloaded")):
            return False
        self._head, self.status = None, head.status
        if not end:
            exchange.upload.drop()
            if not self._is_tunnel:
                self._timer.set("gap", exchange.pool.gap_timeout_s)
        return True

    def _pin_response(self, response_id: bytes | None) -> None:
        if response_id:
            self._awaits_response_id = False
            held = self._exchange.client = HeldDownstream(self._exchange.client)
            self._exchange.worker.driver.pin(Pin(key_of(response_id), self._claim.replica), held.let_go)

    def _outcome(self, last_headers: Headers | None) -> Outcome:
        status, exchange = self.status, self._exchange
        if self._is_tunnel and last_headers and _GRPC_UNAVAILABLE in last_headers:
            return Outcome.REFUSED
        if status < 400:
            return self.watcher.outcome()
        if status in _FULL:
            return Outcome.REFUSED
        is_malformed = exchange.endpoint.generates and not exchange.is_parsed  # llama.cpp answers with 500
        return Outcome.FAILED if status >= 500 and status != 501 and not is_malformed else Outcome.UNSPECIFIED

    def _error(self, cause: str) -> HttpError:
        return errors.replica_failed(self._claim.replica, cause)
