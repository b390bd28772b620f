"""A leg sends one request to one replica, relays the answer, and reports one result."""

from __future__ import annotations

import math
from enum import Enum, auto
from time import monotonic
from typing import Final, Protocol

from capq.apis import errors, grpc
from capq.apis.errors import HttpError
from capq.apis.http import BUSY, HOP_BY_HOP, Head, Headers, end_to_end
from capq.apis.readers import Reader
from capq.apis.translation import TRANSLATIONS
from capq.config.frontend import FrontendConfig
from capq.frontend.downstream.interface import Sink
from capq.frontend.filters.path import reader_of
from capq.frontend.legs.render import Outgoing
from capq.frontend.legs.verdicts import LegResult, failed, failure_in_opening, is_turned_away, result_of
from capq.frontend.retry import Failure
from capq.frontend.timer import Timer
from capq.frontend.upstream import providers
from capq.frontend.upstream.connection import Listener, Upstream
from capq.frontend.upstream.replicas import ReplicaClient
from capq.protocol.enums import Outcome
from capq.protocol.messages import NO_USAGE, PoolRoute, Usage

COPIED_BYTES: Final = 128 << 10  # A larger body is sent in the pieces that it came in, and not copied again.
MAX_OPENING_BYTES: Final = 1 << 20
# An opening that stops in mid-event may be no events at all, so it is held only so long.
HALF_EVENT_S: Final = 0.25

_NOT_RELAYED: Final = HOP_BY_HOP | {
    b"x-request-id",
    b"x-capq-replica",
    b"x-capq-pool",
    b"x-capq-model",
    b"x-capq-queue-ms",
    b"x-accel-buffering",
}
_LOCATIONS: Final = (b"location", b"content-location")


class LegPhase(Enum):
    """Where a leg is. It only goes forward."""

    # It has no connection yet, so the replica has certainly done nothing.
    CONNECTING = auto()
    # The request is on its way, or there, and no head has come.
    SENDING = auto()
    # It has a head, and keeps that and the first bytes from the client. Engines say 200, and may send opening
    # events, before they admit a request. So until content, an error or an end, the request can go elsewhere.
    HOLDING = auto()
    # The client gets the answer, and each piece is read as it comes, for the first token or the answer's id.
    WATCHING = auto()
    # The client gets the answer, which is read in batches.
    RELAYING = auto()
    # Its listener has stopped it, and hears no more of it.
    STOPPED = auto()


class Patience:
    """The timers of one leg."""

    def __init__(
        self, pool: PoolRoute, frontend: FrontendConfig, granted_at: float, send_by: float, deadline_s: float
    ) -> None:
        self.pool = pool
        self.frontend = frontend
        self.granted_at = granted_at
        self.send_by = send_by  # The client's deadline.
        self.deadline_s = deadline_s


class LegListener(Protocol):
    def leg_sent(self) -> None: ...

    def leg_paces_upload(self, is_paused: bool) -> None:
        """The replica has stopped reading a body that streams through, or reads on."""

    def leg_opening(self, head: Head, failure: Failure | None) -> bool:
        """Says whether the sink is to get this answer. If not, the listener has stopped the leg."""

    def leg_first_token(self) -> None: ...

    def leg_stores(self, answer_id: str) -> None:
        """The replica stores the answer under this id, which the client has not seen yet."""

    def leg_ended(self, result: LegResult) -> None: ...


class Leg(Listener):
    """One try of a request on one replica. Its upstream connection calls the `upstream_*` methods."""

    # These come with the answer's head.
    reader: Reader
    fields: dict[bytes, bytes]
    _head: Head

    def __init__(
        self,
        replica: ReplicaClient,
        outgoing: Outgoing,
        patience: Patience,
        sink: Sink,
        listener: LegListener,
    ) -> None:
        self.phase = LegPhase.CONNECTING
        self.has_sent = False
        self.sent_at = 0.0
        self.status = 0  # Set once the sink has it.
        self.has_heard = False  # Bytes have come since `check_timers` was last called.
        self.replica = replica
        self._outgoing = outgoing
        self._patience = patience
        self.sink = sink  # Its listener may put a filter before it, when it takes the opening.
        self._listener = listener
        self._is_tunnel = outgoing.head.is_websocket or replica.speaks_http2
        self._upstream: Upstream | None = None
        self._timer = Timer()
        self._heard_at = monotonic()
        self._was_unread = False  # Its connection was closed before the replica had read the request.
        self._has_head = self._seeks_token = self._seeks_id = self._is_client_slow = False
        self._held, self._held_at = b"", 0.0
        # These are of a large body.
        self._is_replica_slow = False
        self._unsent: list[bytes] | None = None  # The chunks that are left of a whole one, the next one last.
        self._timed_bytes = 0  # How much of one that streams through had come when its timer last began.

    def start(self, *, may_reuse: bool, is_client_slow: bool) -> None:
        self._is_client_slow = is_client_slow
        # A body that streams through cannot be sent again, so it takes no chance on an old connection.
        if may_reuse and self._outgoing.body.is_complete and (idle := self.replica.idle.take()):
            self._upstream, idle.listener = idle, self
            self.upstream_ready()
        else:
            upstream = self._upstream = self.replica.new_upstream()
            upstream.listener = self
            self._timer.set("connect", self._patience.pool.connect_timeout_s)
            upstream.connect(is_opaque=self._is_tunnel)

    def stop(self) -> bool:
        """Closes its connection, and says whether it still had one."""
        upstream, self._upstream, self.phase = self._upstream, None, LegPhase.STOPPED
        if upstream:
            upstream.close()
        return upstream is not None

    def usage(self) -> Usage:
        """Gives the engine's counts. Where it gave none, the events that had content stand for the output."""
        if not self.status:
            return NO_USAGE
        answer = self.reader.catch_up()
        usage = answer.usage
        return usage if usage.output_tokens else usage._replace(output_tokens=answer.content_events)

    def was_taken(self) -> bool:
        """Says whether the replica has worked on the request, as far as can be told."""
        outgoing = self._outgoing
        if self._has_head:
            return not is_turned_away(
                self._head.status, self.reader.catch_up(), outgoing, self.replica.engine
            )
        has_sent_all = self._is_tunnel or (outgoing.body.is_complete and not self._unsent)
        return self.has_sent and has_sent_all and not self._was_unread

    def tells_error(self) -> bool:
        """Says whether the replica has answered with an error, which it may have done before any output."""
        return self._has_head and (self._head.status >= 400 or self.reader.answer.error_status > 0)

    def silent_s(self, now: float) -> float:
        """Says for how long it has waited for a replica that has all of the request."""
        is_waiting = self.has_sent and self._outgoing.body.is_complete
        return now - self._heard_at if is_waiting and not (self._is_client_slow or self._is_tunnel) else 0.0

    def result_so_far(self) -> LegResult | None:
        """Gives the result if the answer has said why it ends, though its body has not ended."""
        return self._result(None) if self.status and self.reader.catch_up().has_ended else None

    def client_slow(self, slow: bool) -> None:
        self._is_client_slow = slow
        self._timer.started_at = self._heard_at = monotonic()
        if self._upstream:
            self._upstream.pause_answer(slow)

    def check_timers(self, now: float) -> None:
        timer, total_s = self._timer, self._patience.pool.total_timeout_s
        if self.has_heard and (self.status or self._is_tunnel):
            timer.started_at = self._heard_at = monotonic()
        self.has_heard = False
        if now - self._patience.granted_at >= (total_s or math.inf):
            self._give_up(errors.timed_out("total", total_s))
        elif (
            self.phase is LegPhase.HOLDING
            and self.reader.may_be_no_events
            and now - self._held_at >= HALF_EVENT_S
        ):
            self._open(self.reader.open())
        elif timer.has_run_out(now) and not self._is_client_slow:
            error = errors.timed_out(timer.name, timer.seconds)
            if timer.name == "connect":
                self.end(failed(Failure.UNREACHABLE, error))
            elif timer.name == "gap":
                self.end(failed(Failure.DIED, error))
            elif timer.name == "first_byte":
                self.end(failed(Failure.TIMED_OUT, error))
            else:
                self._give_up(error)

    def end(self, result: LegResult) -> None:
        """Ends it with an error, unless the sink has all of the answer, and lacks only the body's end."""
        if self.status and self.reader.is_whole:
            self.sink.end(b"")
            result = self._result(None)
        self._report(result)

    # The request.

    def upstream_ready(self) -> None:
        upstream, outgoing = self._upstream, self._outgoing
        head, headers, body = outgoing.head, outgoing.headers, outgoing.body
        assert upstream
        if self._patience.send_by < math.inf and monotonic() >= self._patience.send_by:
            return self._give_up(errors.timed_out("deadline", self._patience.deadline_s))
        self.phase, self.has_sent, self.sent_at = LegPhase.SENDING, True, monotonic()
        self._patience.send_by = math.inf  # The other leg of a handover shares it, and must now go too.
        if self._is_client_slow:
            upstream.pause_answer(True)
        self._time_upload()
        chunks, is_complete = outgoing.take_chunks(), body.is_complete
        size = sum(len(each) for each in chunks)
        length = size if is_complete else body.length and body.length + size - body.held_bytes
        if is_complete and size < COPIED_BYTES:
            self._listener.leg_sent()
            return upstream.begin(head, headers, length, b"".join(chunks), True)
        if is_complete:
            self._unsent = chunks[::-1]
            upstream.begin(head, headers, length, b"", False)
            return self._send_unsent()
        self._listener.leg_paces_upload(False)
        body.drop()
        upstream.begin(head, headers, length, b"", False)
        for chunk in chunks:
            upstream.write(chunk, False)
        return None

    def _send_unsent(self) -> None:
        """Sends a whole body only as fast as the replica reads it, since a connection may copy what waits."""
        while self._unsent and self._upstream and not self._is_replica_slow:
            chunk = self._unsent.pop()
            self._upstream.write(chunk, not self._unsent)
            if not self._unsent:
                self._listener.leg_sent()

    def forward_body(self) -> bool:
        """Sends on what has come of a body that streams through. Says whether it could."""
        if self._upstream and self.has_sent:
            body = self._outgoing.body
            self._upstream.write(body.take(), body.is_complete)
            # It holds a slot, so a trickle of bytes must not keep its timer from running out.
            settings = self._patience.frontend
            min_bytes = settings.timeouts.body * settings.limits.min_upload_rate
            if body.received_bytes - self._timed_bytes >= min_bytes or body.is_complete or self._is_tunnel:
                self._time_upload()
        return self.has_sent

    def upstream_busy(self, busy: bool) -> None:
        self._is_replica_slow = busy
        if self._outgoing.body.is_complete:
            self._send_unsent()
        else:
            self._listener.leg_paces_upload(busy)
            self._time_upload()

    def _time_upload(self) -> None:
        """Runs the timer of whichever side is being waited for."""
        patience, self._timed_bytes = self._patience, self._outgoing.body.received_bytes
        if self._is_tunnel:
            self._timer.set("tunnel", patience.pool.tunnel_timeout_s)
        elif self.status:
            self._timer.started_at = monotonic()
        elif self._outgoing.body.is_complete or self._is_replica_slow:
            self._timer.set("first_byte", patience.pool.first_byte_timeout_s)
        else:
            self._timer.set("body", patience.frontend.timeouts.body)

    # The answer.

    def upstream_head(self, status: int, headers: Headers, fields: dict[bytes, bytes], sized: bool) -> None:
        outgoing, engine = self._outgoing, self.replica.engine
        headers = end_to_end(headers, fields, _NOT_RELAYED)
        self.fields = fields
        if self.replica.is_provider:
            headers = providers.answer_headers(headers)
        elif any(name in fields for name in _LOCATIONS):
            headers = [
                (name, self.replica.relocate(value) if name in _LOCATIONS else value)
                for name, value in headers
            ]
        head = self._head = Head(status, headers, sized)
        reader = self.reader = reader_of(
            head, fields, outgoing.dialect, engine, outgoing.reading, outgoing.hides_usage
        )
        self.phase, self._has_head = LegPhase.HOLDING, True
        if status < 300:
            # A known engine's stream has events, so one that stops before its first has been cut too.
            is_known = bool(engine.name) or outgoing.is_translation
            reader.answer.promises_end = reader.is_stream and is_known and outgoing.route in TRANSLATIONS
            reader.answer.ends_by_token = outgoing.ends_by_token
            reader.answer.counts_end_token = outgoing.route in engine.hides_aborts_on
            self._seeks_token, self._seeks_id = reader.is_stream, outgoing.dialect.stores_answers
        if reader.is_stream or b"x-accel-buffering" in fields:
            head.headers.append((b"x-accel-buffering", fields.get(b"x-accel-buffering", b"no")))
        if reader.is_stream and self._upstream and engine.closes_after_stream:
            self._upstream.may_be_reused = False

    def upstream_data(self, data: bytes) -> None:
        """Relays what came in one read. This runs for each streamed event, so it does as little as it can."""
        self.has_heard = True
        if self.phase is LegPhase.RELAYING:
            return self.sink.data(self.reader.relay(data))
        if not self.reader.may_be_no_events:
            self._held_at = monotonic()
        data = self._read(data, False)
        if self.phase is LegPhase.WATCHING:
            self.phase = LegPhase.WATCHING if self._seeks_token or self._seeks_id else LegPhase.RELAYING
            return self.sink.data(data)
        # Only the body of a provider's 429 tells whether a pause would help.
        is_plain_refusal = self._head.status in BUSY and not self.replica.is_provider
        is_held = self._outgoing.is_inference and not (self._is_tunnel or is_plain_refusal)
        if is_held and not self.reader.has_verdict and len(self._held) < MAX_OPENING_BYTES:
            self._held += data
        else:
            self._open(data)
        return None

    def upstream_end(self, data: bytes, trailers: Headers | None = None) -> None:
        self._upstream, reader = None, self.reader
        data = self._read(data, True)
        if reader.is_cut:
            self._end_cut(data)
        elif self.phase is not LegPhase.HOLDING:
            self.sink.end(data, trailers)  # The client must not wait for bookkeeping.
            self._report(self._result(trailers))
        elif self._offer():
            self.sink.end(self._held + data, trailers)
            self._report(self._result(trailers or self._head.headers))

    def upstream_lost(self, failure: Failure, cause: str) -> None:
        self._upstream, self._was_unread = None, failure in (Failure.STALE, Failure.RESET_AT_ONCE)
        self.end(failed(failure, self._error(cause)))

    def upstream_not_tried(self, error: HttpError) -> None:
        self._upstream = None
        self._give_up(error)

    def _read(self, data: bytes, end: bool) -> bytes:
        reader = self.reader
        data = reader.feed(data, end)
        if self._seeks_id and (reader.answer.id or reader.has_content):
            self._seeks_id = False
            if reader.answer.id:
                self._listener.leg_stores(reader.answer.id)
        if self._seeks_token and reader.has_content:
            self._seeks_token = False
            self._listener.leg_first_token()
        return data

    def _offer(self) -> bool:
        """Offers the listener the answer. If it takes it, gives the sink the head, and says so."""
        head = self._head
        failure = failure_in_opening(head.status, self.reader.answer, self._outgoing, self.replica.engine)
        if not self._listener.leg_opening(head, failure):
            return False
        self.status, self.phase = (
            head.status,
            LegPhase.WATCHING if self._seeks_token or self._seeks_id else LegPhase.RELAYING,
        )
        self.sink.start(head)
        return True

    def _open(self, data: bytes) -> bool:
        """Offers the answer before its end, and relays what was held and `data`."""
        data, self._held = self._held + data, b""
        if is_taken := self._offer():
            if not self._is_tunnel:
                self._timer.set("gap", self._patience.pool.gap_timeout_s)
            self.sink.data(data)
            if self.reader.is_stream and self._upstream:
                self._upstream.expect_events()
        return is_taken

    def _end_cut(self, data: bytes) -> None:
        """Ends a leg whose stream has ended before its answer, or in an error that a gate withholds."""
        if self.phase is not LegPhase.HOLDING:
            self.sink.data(data)
        elif self.reader.has_content and not self._open(data):
            return
        result = self._result(None) if self.reader.answer.error_status and self.status else None
        if result and result.error_code:
            error = HttpError(result.status, result.error_code, f"replica {self.replica.info.url} failed")
            failure = Failure.DIED if result.outcome is Outcome.FAILED else result.failure
            self.end(LegResult(result.status, result.outcome, error, failure))
        else:
            self.end(failed(Failure.DIED, self._error("its stream ended before the answer did")))

    def _result(self, last_headers: Headers | None) -> LegResult:
        if self._is_tunnel and last_headers and grpc.UNAVAILABLE in last_headers:
            return LegResult(self.status, Outcome.REFUSED)
        return result_of(self.status, self.reader.answer, self._outgoing, self.replica.engine)

    def _report(self, result: LegResult) -> None:
        if self.phase is not LegPhase.STOPPED:  # What it last gave the sink may have ended the request.
            self._listener.leg_ended(result)

    def _give_up(self, error: HttpError) -> None:
        self.end(LegResult(error.status, Outcome.UNSPECIFIED, error))

    def _error(self, cause: str) -> HttpError:
        return errors.replica_failed(self.replica.info.url, cause)
