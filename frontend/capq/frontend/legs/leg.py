"""A leg sends one request to one replica, relays the answer, and reports one result.

Engines say 200, and may send opening events, before they admit a request. So on inference routes a leg holds
the answer's opening until it shows content, an error or an end. Until then the client has nothing, and the
request can still go elsewhere.
"""

from __future__ import annotations

import math
from time import monotonic
from typing import Protocol

from msgspec import Struct

from capq.admission.bodies import RequestBody
from capq.apis import errors, grpc
from capq.apis.dialect import ABORTED, ERROR_BODIES, PLAIN, Answer, Dialect, Transcript
from capq.apis.errors import HttpError
from capq.apis.http import BUSY, HOP_BY_HOP, Head, Headers, Request, end_to_end
from capq.apis.readers import Reader, reader_for
from capq.config.frontend import FrontendConfig
from capq.frontend.downstream.interface import Downstream
from capq.frontend.retry import Failure
from capq.frontend.timer import Timer
from capq.frontend.upstream.connection import Upstream
from capq.frontend.upstream.replicas import ReplicaClient
from capq.protocol.messages import NO_USAGE, Outcome, PoolRoute, Usage

COPIED_BYTES = 128 << 10  # A larger body is sent in the pieces that it came in, and not copied again.
MAX_OPENING_BYTES = 1 << 20
HALF_EVENT_S = 0.25  # An opening that stops in mid-event may be no events at all, so it is held only so long.
READ_BATCH_BYTES = 4096  # Decoding events in batches costs a fraction of decoding each as it comes.

_NOT_RELAYED = HOP_BY_HOP | {b"x-request-id", b"x-capq-replica", b"x-capq-queue-ms", b"x-accel-buffering"}
_LOCATIONS = {b"location", b"content-location"}


class Outgoing(Struct, gc=False):
    """What a leg sends, and how it is to read the answer."""

    request: Request
    headers: Headers
    body: RequestBody
    dialect: Dialect
    is_inference: bool
    is_malformed: bool  # llama.cpp answers such a body with 500, which is then no failure of its own.
    data: bytes | None = None  # It is sent in place of the body.
    transcript: Transcript | None = None  # For the answer's text.


class Timeouts(Struct, gc=False):
    pool: PoolRoute
    frontend: FrontendConfig
    granted_at: float
    send_by: float  # The client's deadline.
    deadline_s: float


class Result(Struct, gc=False):
    status: int
    outcome: Outcome
    error: HttpError | None = None  # For the client, unless another leg follows.
    failure: Failure | None = None  # Set if another leg might succeed.
    error_code: str = ""  # For the records, if the replica has told the client of an error itself.


class LegListener(Protocol):
    def leg_opening(self, head: Head, failure: Failure | None) -> bool:
        """Says whether the client is to get this answer. If not, the listener has stopped the leg."""

    def leg_first_token(self) -> None: ...

    def leg_stores(self, answer_id: str) -> None:
        """The replica stores the answer under this id, which the client has not seen yet."""

    def leg_ended(self, result: Result) -> None: ...


class Leg:
    """Its upstream connection calls the `upstream_*` methods."""

    _reader: Reader  # Set with the answer's head.

    def __init__(
        self,
        replica: ReplicaClient,
        outgoing: Outgoing,
        timeouts: Timeouts,
        client: Downstream,
        listener: LegListener,
    ) -> None:
        self.status = 0  # Set once the client has it.
        self.has_heard = False  # Bytes have come since `check_timers` was last called.
        self.replica = replica
        self._outgoing = outgoing
        self._timeouts = timeouts
        self._client = client
        self._listener = listener
        self._is_tunnel = outgoing.request.is_websocket or replica.speaks_http2
        self._timer = Timer()
        self._upstream: Upstream | None = None
        self._is_sending = self._is_replica_slow = self._is_client_slow = False
        self._head: Head | None = None  # Until the client has it.
        self._held = b""
        self._held_at = 0.0
        self._seeks_token = self._seeks_id = False
        self._is_steady = False  # Nothing more is looked for before the answer's end.
        self._unread = bytearray()
        self._heard_at = monotonic()
        self._timed_bytes = 0  # How much of the body had come when its timer was last started.

    def start(self, *, may_reuse: bool, is_client_slow: bool) -> None:
        self._is_client_slow = is_client_slow
        # A body that streams through cannot be sent again, so it takes no chance on an old connection.
        if may_reuse and self._outgoing.body.is_complete and (idle := self.replica.idle.take()):
            self._upstream, idle.listener = idle, self
            self.upstream_ready()
        else:
            upstream = self._upstream = self.replica.new_upstream()
            upstream.listener = self
            self._timer.set("connect", self._timeouts.pool.connect_timeout_s)
            upstream.connect(is_opaque=self._is_tunnel)

    def stop(self) -> bool:
        """Closes its connection, and says whether it still had one."""
        upstream, self._upstream, self._is_sending = self._upstream, None, False
        if upstream:
            upstream.close()
        return upstream is not None

    def usage(self) -> Usage:
        """Gives the engine's counts. Where it gave none, the events that had content stand for the output."""
        if not self.status:
            return NO_USAGE
        answer = self.read_to_date().answer
        usage = answer.usage
        return usage if usage.output_tokens else usage._replace(output_tokens=answer.content_events)

    @property
    def answer(self) -> Answer | None:
        """What has been read of an answer that the client has."""
        return self.read_to_date().answer if self.status else None

    @property
    def has_sent(self) -> bool:
        return self._is_sending

    def silent_s(self, now: float) -> float:
        """Says for how long it has waited for a replica that has all of the request."""
        is_waiting = self._is_sending and self._outgoing.body.is_complete
        return now - self._heard_at if is_waiting and not (self._is_client_slow or self._is_tunnel) else 0.0

    def result_so_far(self) -> Result | None:
        """Gives the result if the answer's last event has been relayed, though its body has not ended."""
        return self._result(None) if self.status and self.read_to_date().answer.has_ended else None

    def error_frame(self, error: HttpError, dialect: Dialect) -> bytes:
        return self.read_to_date().error_frame(error, dialect)

    def client_slow(self, slow: bool) -> None:
        self._is_client_slow = slow
        self._timer.started_at = self._heard_at = monotonic()
        if self._upstream:
            self._upstream.pause_answer(slow)

    def check_timers(self, now: float) -> None:
        timer, total_s = self._timer, self._timeouts.pool.total_timeout_s
        if self.has_heard and (self.status or self._is_tunnel):
            timer.started_at = self._heard_at = monotonic()
        self.has_heard = False
        if now - self._timeouts.granted_at >= (total_s or math.inf):
            self._give_up(errors.timed_out("total", total_s))
        elif self._held and self._reader.is_mid_event and now - self._held_at >= HALF_EVENT_S:
            self._open(b"", False)
        elif timer.has_run_out(now) and not self._is_client_slow:
            error = errors.timed_out(timer.name, timer.seconds)
            if timer.name == "connect":
                self._fail(Failure.UNREACHABLE, error)
            elif timer.name == "gap":
                self._fail(Failure.DIED, error)
            else:
                self._give_up(error, Outcome.FAILED if timer.name == "first_byte" else Outcome.UNSPECIFIED)

    # The request.

    def upstream_ready(self) -> None:
        upstream, outgoing = self._upstream, self._outgoing
        request, headers, body = outgoing.request, outgoing.headers, outgoing.body
        assert upstream
        if self._timeouts.send_by < math.inf and monotonic() >= self._timeouts.send_by:
            return self._give_up(errors.timed_out("deadline", self._timeouts.deadline_s))
        self._is_sending = True
        if self._is_client_slow:
            upstream.pause_answer(True)
        self._time_upload()
        chunks, is_complete, length = body.chunks, body.is_complete, body.held_bytes
        body.is_spare = is_complete
        if outgoing.data is not None:
            chunks, length = [outgoing.data], len(outgoing.data)
        if is_complete and length < COPIED_BYTES:
            return upstream.begin(request, headers, length, b"".join(chunks), True)
        if not is_complete:
            self._client.resume_upload()
            body.drop()
        upstream.begin(request, headers, length if is_complete else body.length, b"", False)
        for number, chunk in enumerate(chunks, 1):
            upstream.write(chunk, is_complete and number == len(chunks))
        return None

    def forward_body(self) -> bool:
        """Sends on what has come of a body that streams through. Says whether it could."""
        if self._upstream and self._is_sending:
            body = self._outgoing.body
            self._upstream.write(body.take(), body.is_complete)
            # It holds a token, so a trickle of bytes must not keep its timer from running out.
            settings = self._timeouts.frontend
            min_bytes = settings.timeouts.body * settings.limits.min_upload_rate
            if body.received_bytes - self._timed_bytes >= min_bytes or body.is_complete or self._is_tunnel:
                self._time_upload()
        return self._is_sending

    def upstream_busy(self, busy: bool) -> None:
        if not self._outgoing.body.is_complete:
            self._is_replica_slow = busy
            (self._client.pause_upload if busy else self._client.resume_upload)()
            self._time_upload()

    def _time_upload(self) -> None:
        """Runs the timer of whichever side is being waited for."""
        timeouts, self._timed_bytes = self._timeouts, self._outgoing.body.received_bytes
        if self._is_tunnel:
            self._timer.set("tunnel", timeouts.pool.tunnel_timeout_s)
        elif self.status:
            self._timer.started_at = monotonic()
        elif self._outgoing.body.is_complete or self._is_replica_slow:
            self._timer.set("first_byte", timeouts.pool.first_byte_timeout_s)
        else:
            self._timer.set("body", timeouts.frontend.timeouts.body)

    # The answer.

    def upstream_head(self, status: int, headers: Headers, fields: dict[bytes, bytes], sized: bool) -> None:
        dialect = self._outgoing.dialect if status < 300 else PLAIN if status < 400 else ERROR_BODIES
        reader = self._reader = reader_for(dialect, fields)
        reader.answer.transcript = self._outgoing.transcript
        self._seeks_token, self._seeks_id = reader.is_stream and status < 300, dialect.stores_answers
        if not _NOT_RELAYED.isdisjoint(fields):
            headers = end_to_end(headers, fields, _NOT_RELAYED)
        if not _LOCATIONS.isdisjoint(fields):
            headers = [
                (name, self.replica.relocate(value) if name in _LOCATIONS else value)
                for name, value in headers
            ]
        if reader.is_stream or b"x-accel-buffering" in fields:
            headers.append((b"x-accel-buffering", fields.get(b"x-accel-buffering", b"no")))
        if reader.is_stream and self._upstream and self.replica.engine.closes_after_stream:
            self._upstream.may_be_reused = False
        self._head = Head(status, headers, sized)

    def upstream_data(self, data: bytes) -> None:
        """Relays what came in one read. This runs for each streamed event, so it does as little as it can."""
        self.has_heard = True
        if not self._is_steady:
            return self._watch(data)
        self._unread += data
        if len(self._unread) > READ_BATCH_BYTES:
            self.read_to_date()
        return self._client.send_event(data)

    def upstream_end(self, data: bytes, trailers: Headers | None = None) -> None:
        self._upstream, head = None, self._head
        self.read_to_date().feed(data, True)
        self._look()
        answer = self._reader.answer
        if answer.promises_end and not (answer.has_ended or answer.error_status):
            transcript = self._outgoing.transcript
            if not head:
                self._client.send(None, data, False)
            elif transcript.events if transcript else self._reader.has_content:
                self._open(data, False)
            self._fail(Failure.DIED, self._error("its stream ended before the answer did"))
        elif not head:
            self._client.send(None, data, True, trailers)  # The client must not wait for bookkeeping.
            self._listener.leg_ended(self._result(trailers))
        elif self._open(data, True, trailers):
            self._listener.leg_ended(self._result(trailers or head.headers))

    def upstream_lost(self, failure: Failure, cause: str) -> None:
        self._upstream = None
        self._fail(failure, self._error(cause))

    def upstream_not_tried(self, error: HttpError) -> None:
        self._upstream = None
        self._give_up(error)

    def _watch(self, data: bytes) -> None:
        """Reads each piece as it comes, until the opening is over."""
        reader = self._reader
        if not reader.is_mid_event:
            self._held_at = monotonic()
        reader.feed(data, False)
        self._look()
        if not self._head:
            self._client.send(None, data, False)
        elif self._holds_opening(self._head):
            self._held += data
        else:
            self._open(data, False)
        self._is_steady = not (self._head or self._seeks_token or self._seeks_id)

    def _look(self) -> None:
        reader = self._reader
        if self._seeks_id and (reader.answer.id or reader.has_content):
            self._seeks_id = False
            if reader.answer.id:
                self._listener.leg_stores(reader.answer.id)
        if self._seeks_token and reader.has_content:
            self._seeks_token = False
            self._listener.leg_first_token()

    def _holds_opening(self, head: Head) -> bool:
        reader = self._reader
        has_verdict = (
            head.status in BUSY or reader.has_content or reader.answer.error_status or reader.answer.has_ended
        )
        is_held = self._outgoing.is_inference and not self._is_tunnel
        return is_held and not has_verdict and len(self._held) < MAX_OPENING_BYTES

    def _open(self, data: bytes, end: bool, trailers: Headers | None = None) -> bool:
        """Offers the listener the answer. If it takes it, sends what was held and `data`, and says so."""
        head, data, self._held = self._head, self._held + data, b""
        assert head
        if not self._listener.leg_opening(head, self._failure_in_opening(head)):
            return False
        self._head, self.status = None, head.status
        if not (end or self._is_tunnel):
            self._timer.set("gap", self._timeouts.pool.gap_timeout_s)
        self._client.send(head, data, end, trailers)
        return True

    def _failure_in_opening(self, head: Head) -> Failure | None:
        if (status := self._status_meant(head.status)) < 400:
            return None
        if status in BUSY:
            return Failure.REFUSED
        if not self._outgoing.is_inference:
            return None
        message, engine = self._reader.answer.error_message, self.replica.engine
        if engine.is_leaving(status, message):
            return Failure.LEAVING
        if any(words in message for words in engine.length_errors):
            return Failure.TOO_LONG
        if status == ABORTED != head.status or (status >= 500 and message.startswith(engine.dying_errors)):
            return Failure.DIED
        return Failure.ERRORED if self._is_server_error(status) else None

    def _is_server_error(self, status: int) -> bool:
        return status >= 500 and status != 501 and not self._outgoing.is_malformed

    def _status_meant(self, status: int) -> int:
        """Gives the status of an error inside a successful answer. Only inference is judged so."""
        answer = self._reader.answer
        if not (answer.error_status and status < 300 and self._outgoing.is_inference):
            return status
        # A replica that has given content has not refused, whatever it says later.
        return ABORTED if answer.error_status in BUSY and answer.content_events else answer.error_status

    def _result(self, last_headers: Headers | None) -> Result:
        status = self._status_meant(self.status)
        if status in BUSY or (self._is_tunnel and last_headers and grpc.UNAVAILABLE in last_headers):
            outcome = Outcome.REFUSED
        elif status < 400:
            outcome = Outcome.SERVED
        else:
            outcome = Outcome.FAILED if self._is_server_error(status) else Outcome.UNSPECIFIED
        return Result(status, outcome, error_code="" if status == self.status else "error_in_answer")

    def read_to_date(self) -> Reader:
        if self._unread:
            self._reader.feed(bytes(self._unread), False)
            self._unread.clear()
        return self._reader

    def _fail(self, failure: Failure, error: HttpError) -> None:
        self._listener.leg_ended(Result(error.status, failure.outcome, error, failure))

    def _give_up(self, error: HttpError, outcome: Outcome = Outcome.UNSPECIFIED) -> None:
        self._listener.leg_ended(Result(error.status, outcome, error))

    def _error(self, cause: str) -> HttpError:
        return errors.replica_failed(self.replica.info.url, cause)
