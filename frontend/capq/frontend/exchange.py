"""The life of one request: read, route, acquire, connect, relay, finish.

A client connection calls the `client_*` methods, and an upstream connection the `upstream_*` ones.
Every path ends in `_finish`, which is harmless when repeated and gives the token back.
"""

from __future__ import annotations

import math
from time import monotonic
from typing import TYPE_CHECKING

from msgspec.structs import replace

from capq.client.claims import Claim
from capq.client.session import NO_USAGE, Usage
from capq.config.schema import Timeouts
from capq.frontend import errors, routing
from capq.frontend.answers import Watcher
from capq.frontend.endpoints import Api, endpoint_of
from capq.frontend.errors import HttpError
from capq.frontend.held import HeldDownstream
from capq.frontend.http import HOP_BY_HOP, Downstream, Head, Headers, Request, hop_by_hop
from capq.frontend.retries import Failure
from capq.frontend.uploads import Upload
from capq.frontend.upstream import Upstream
from capq.protocol.keys import key_of
from capq.protocol.messages import Acquire, Outcome, Pin, PoolRoute, RefusalReason

if TYPE_CHECKING:
    from capq.frontend.origins import Origin
    from capq.frontend.worker import Worker

CLIENT_LEFT = 499  # for metrics only
_ROUTES_TIMEOUT_S = Timeouts().queue
_OURS = HOP_BY_HOP | {b"x-request-id", b"x-capq-replica", b"x-capq-queue-ms", b"x-accel-buffering"}
_OUTCOMES = {
    Failure.UNREACHABLE: Outcome.UNREACHABLE,
    Failure.REFUSED: Outcome.REFUSED,
    Failure.DIED: Outcome.FAILED,
}


class Exchange:
    # Set once the request is routed.
    _pool: PoolRoute
    _acquire: Acquire
    # Set for each attempt.
    _origin: Origin
    _watcher: Watcher

    def __init__(self, worker: Worker, client: Downstream, request: Request) -> None:
        self._worker = worker
        self._client = client
        self._request = request
        self._endpoint = endpoint_of(request.target)
        self._id = worker.request_id(request)
        self._upload = Upload(worker.bodies, request, self._endpoint)
        self._started_at = monotonic()
        self._is_read = self._is_finished = self._is_parsed = False
        self._pool_name = ""
        self._claim: Claim | None = None
        self._upstream: Upstream | None = None
        self._is_sending = False  # the upstream has the request's head
        self._head: Head | None = None  # until the client has it
        self._status = 0  # once the client has it
        self._tried: tuple[str, ...] = ()
        self._failure: HttpError | None = None
        self._has_died = self._is_client_slow = self._is_replica_slow = False
        self._queued_s = 0.0
        self._timer, self._timer_s, self._timer_from = "", math.inf, 0.0
        self._ends_by = math.inf

    # Read.

    def start(self, data: bytes, end: bool) -> None:
        """With as much of the body as came with the head."""
        request, worker = self._request, self._worker
        try:
            if answer := worker.own_routes.answer(request, self._endpoint):
                self._is_finished = True
                return self._client.send(*answer, True)
            worker.admit(self)
            if not end:
                self._upload.check_length(request.length or 0)
                if request.fields.get(b"expect", b"").lower() == b"100-continue":
                    self._client.invite_body()
        except HttpError as error:
            return self.fail(error)
        return self.client_data(data, end)

    def client_data(self, data: bytes, end: bool) -> None:
        if self._is_finished:
            return
        upload = self._upload
        try:
            upload.add(data, end)
        except HttpError as error:
            self.fail(error)
            return
        if self._is_sending:
            self._forward_upload()
        elif not end and upload.held_bytes < upload.buffer_bytes:
            self._set_timer("body", self._worker.settings.timeouts.body)
        else:
            if not end and upload.held_bytes:
                self._client.pause_upload()
            if not self._is_read:
                self._is_read = True
                self._set_timer("queue", _ROUTES_TIMEOUT_S)
                self.route()

    def client_gone(self) -> None:
        if self._status and self._watcher.is_finished():  # SDKs hang up on the last event
            self._finish(self._status, self._watcher.outcome(), self._watcher.usage())
        else:
            self._finish(CLIENT_LEFT)

    def client_slow(self, slow: bool) -> None:
        self._is_client_slow, self._timer_from = slow, monotonic()
        if self._upstream:
            self._upstream.pause_answer(slow)

    # Route and acquire.

    def route(self) -> None:
        worker, body = self._worker, self._upload.peek()
        try:
            routed = routing.route(worker.routes, self._request, self._endpoint, body)
            if routed is None:
                worker.unrouted[self] = None
                return
            if worker.origins.adds_keys(routed.pool.name):
                routing.check_allowed(routed.pool, self._endpoint)
        except HttpError as error:
            self.fail(error)
            return
        if routed.body is not body:
            growth = self._upload.rewrite(routed.body)
            self._request.length = self._request.length and self._request.length + growth
        self._pool, self._acquire, self._is_parsed = routed.pool, routed.acquire, routed.is_parsed
        self._pool_name = routed.pool.name
        routed.acquire.request_id = self._id.decode()
        worker.retries.earn(routed.pool)
        self._ask(routed.acquire)

    def _ask(self, acquire: Acquire) -> None:
        self._timer_s = math.inf  # the queue's timer is the broker's
        self._claim = self._worker.driver.acquire(acquire, self._claim_changed, monotonic())

    def _claim_changed(self, claim: Claim) -> None:
        if claim.refusal:
            has_run_out = self._failure and claim.refusal.reason is RefusalReason.NO_REPLICA
            self.fail(self._failure if self._failure and has_run_out else errors.refused(claim.refusal))
        elif claim.aborted:
            self.fail(HttpError(503, "broker_lost", "the broker is away, and on_broker_loss is abort"))
        elif origin := self._worker.origins.get(claim.replica):
            self._origin = origin
            self._queued_s += claim.granted_at - claim.asked_at
            self._ends_by = claim.granted_at + (self._pool.total_timeout_s or math.inf)
            # A body that streams through cannot be sent again, so it takes no chance on an old socket.
            self._connect(origin.take_idle() if self._upload.is_complete else None)
        else:
            self._attempt_failed(Failure.UNREACHABLE, "it was removed")

    # Connect and send.

    def _connect(self, idle: Upstream | None) -> None:
        upstream = self._upstream = idle or Upstream(self._origin)
        upstream.listener = self
        if idle:
            self.upstream_ready()
        else:
            self._set_timer("connect", self._pool.connect_timeout_s)
            upstream.connect()

    def upstream_ready(self) -> None:
        request, upload, upstream = self._request, self._upload, self._upstream
        assert upstream and self._claim
        length = upload.held_bytes if upload.is_complete else request.length
        head = self._origin.request_head(request, self._id, self._claim.rank, length)
        self._is_sending = True
        if self._is_client_slow:
            upstream.pause_answer(True)
        if upload.is_complete:
            self._set_timer("first_byte", self._pool.first_byte_timeout_s)
            upstream.begin(head + upload.peek(), is_head_request=request.method == b"HEAD", is_whole=True)
        else:
            upstream.begin(head, is_head_request=request.method == b"HEAD", is_whole=False)
            self._client.resume_upload()
            self._forward_upload()

    def _forward_upload(self) -> None:
        assert self._upstream
        data, end = self._upload.take(), self._upload.is_complete
        if self._request.length is None:
            data = (b"%x\r\n%b\r\n" % (len(data), data) if data else b"") + (b"0\r\n\r\n" if end else b"")
        self._upstream.write(data, end)
        self._time_upload()

    def upstream_busy(self, busy: bool) -> None:
        if not self._upload.is_complete:
            self._is_replica_slow = busy
            (self._client.pause_upload if busy else self._client.resume_upload)()
            self._time_upload()

    def _time_upload(self) -> None:
        """Runs the timer of whichever side is being waited for."""
        if self._status:
            self._timer_from = monotonic()
        elif self._upload.is_complete or self._is_replica_slow:
            self._set_timer("first_byte", self._pool.first_byte_timeout_s)
        else:
            self._set_timer("body", self._worker.settings.timeouts.body)

    # Relay.

    def upstream_head(self, status: int, headers: Headers, fields: dict[bytes, bytes], sized: bool) -> None:
        if status in (429, 503) and self._try_elsewhere(Failure.REFUSED, f"it answered {status}"):
            return
        self._watcher = Watcher(self._endpoint.api if status < 300 else Api.OTHER, fields)
        dropped = hop_by_hop(headers, fields, _OURS)
        headers = [header for header in headers if header[0] not in dropped]
        queue_ms = b"%d" % (self._queued_s * 1000)
        headers += (self._origin.label, (b"x-capq-queue-ms", queue_ms), (b"x-request-id", self._id))
        if self._watcher.is_stream or b"x-accel-buffering" in fields:
            headers.append((b"x-accel-buffering", fields.get(b"x-accel-buffering", b"no")))
        self._head = Head(status, headers, sized)

    def upstream_data(self, data: bytes, end: bool) -> None:
        """The hot path: once for each streamed event."""
        watcher, head, claim = self._watcher, self._head, self._claim
        assert claim
        now = monotonic()
        if end:
            self._upstream = None
        if head:
            if not data and not end and self._endpoint.generates:
                return  # a 200 may not mean admitted; while we hold it, the request can still move
            if watcher.opens_with_refusal(data) and self._try_elsewhere(Failure.REFUSED, "it is overloaded"):
                return
            self._commit(head, now)
        if not watcher.has_token and watcher.finds_first_token(data) and self._status < 300:
            self._worker.driver.first_token(claim, now)
            self._worker.metrics.first_token(self._pool_name, now - self._started_at)
        if self._endpoint.api is Api.RESPONSES and self._status < 300:
            self._pin_response(watcher.find_response_id(data), claim)
        watcher.feed(data)
        if not end:
            self._timer_from = now
            self._worker.active_replicas.add(claim.replica)
            self._client.send(head, data, False)
        elif watcher.is_cut():
            self._client.send(head, data, False)
            self.fail(_replica_error(claim, "its stream ended before the answer did"), Outcome.FAILED)
        else:
            self._finish(self._status, self._outcome(), watcher.usage())
            self._client.send(head, data, True)

    def _commit(self, head: Head, now: float) -> None:
        """From here on the request stays with this replica."""
        self._head, self._status = None, head.status
        self._timer, self._timer_s, self._timer_from = "gap", self._pool.gap_timeout_s, now
        self._upload.drop()

    def _pin_response(self, response_id: bytes | None, claim: Claim) -> None:
        if response_id:
            held = self._client = HeldDownstream(self._client)
            self._worker.driver.pin(Pin(key_of(response_id), claim.replica), held.let_go)

    def _outcome(self) -> Outcome:
        status = self._status
        if status < 400:
            return self._watcher.outcome()
        if status in (429, 503):
            return Outcome.REFUSED
        is_malformed = self._endpoint.generates and not self._is_parsed  # llama.cpp answers that with 500
        return Outcome.FAILED if status >= 500 and status != 501 and not is_malformed else Outcome.UNSPECIFIED

    # Fail, or try again.

    def upstream_lost(self, cause: str) -> None:
        upstream, self._upstream = self._upstream, None
        assert upstream
        if not upstream.is_connected:
            self._attempt_failed(Failure.UNREACHABLE, cause)
        elif upstream.is_reused and not upstream.has_answered:
            self._connect(None)  # it closed an idle connection just as we used it
        else:
            self._attempt_failed(Failure.DIED, cause)

    def _attempt_failed(self, failure: Failure, cause: str, error: HttpError | None = None) -> None:
        assert self._claim
        error = error or _replica_error(self._claim, cause)
        if not self._try_elsewhere(failure, cause):
            self.fail(error, _OUTCOMES[failure])

    def _try_elsewhere(self, failure: Failure, cause: str) -> bool:
        claim, worker = self._claim, self._worker
        assert claim
        tried = (*self._tried, claim.replica)
        # Only inference is safe to repeat, and only once: the request itself may be what kills replicas.
        is_unsafe = failure is Failure.DIED and (self._has_died or not self._endpoint.route)
        if is_unsafe or not self._upload.is_whole:
            return False
        if not worker.retries.allow(self._pool, self._acquire, tried, failure):
            return False
        self._tried, self._failure = tried, _replica_error(claim, cause)
        self._has_died |= failure is Failure.DIED
        self._end_attempt(_OUTCOMES[failure], NO_USAGE)
        worker.metrics.retry(self._pool_name)
        self._ask(replace(self._acquire, exclude=tried, waited_s=self._queued_s))
        return True

    def _set_timer(self, name: str, seconds: float) -> None:
        self._timer, self._timer_s, self._timer_from = name, seconds, monotonic()

    def check_timers(self, now: float) -> None:
        if now >= self._ends_by:
            self.fail(errors.timed_out("total", self._pool.total_timeout_s))
        elif now - self._timer_from >= self._timer_s and not self._is_client_slow:
            error = errors.timed_out(self._timer, self._timer_s)
            if self._timer == "connect":
                self._attempt_failed(Failure.UNREACHABLE, str(error), error)
            else:
                self.fail(error, Outcome.FAILED if error.status == 504 else Outcome.UNSPECIFIED)

    def fail(self, error: HttpError, outcome: Outcome = Outcome.UNSPECIFIED) -> None:
        if self._is_finished:
            return
        self._worker.metrics.error(self._pool_name, error.code)
        self._finish(error.status, outcome)
        if self._status:
            self._client.send(None, self._watcher.error_frame(error), False)
            self._client.abort()
        else:
            self._client.send(*error.answer(self._endpoint.api, self._id), True)

    # Finish.

    def _end_attempt(self, outcome: Outcome, usage: Usage) -> None:
        claim, upstream, worker = self._claim, self._upstream, self._worker
        self._claim = self._upstream = self._head = None
        self._is_sending, self._ends_by = False, math.inf
        if claim and upstream:
            upstream.close()
            worker.driver.release_soon(claim, outcome, usage)  # after the socket has really closed
        elif claim:
            worker.driver.release(claim, outcome, usage)

    def _finish(self, status: int, outcome: Outcome = Outcome.UNSPECIFIED, usage: Usage = NO_USAGE) -> None:
        if self._is_finished:
            return
        self._is_finished = True
        if claim := self._claim:
            queued_s = self._queued_s if claim.replica else claim.waited_s(monotonic())
            self._worker.metrics.queued(self._pool_name, queued_s)
        self._end_attempt(outcome, usage)
        self._upload.drop()
        self._worker.retire(self)
        self._worker.metrics.finished(self._pool_name, status, monotonic() - self._started_at)


def _replica_error(claim: Claim, cause: str) -> HttpError:
    return HttpError(502, "replica_failed", f"replica {claim.replica} failed: {cause}")
