"""The life of one request: read it, route it, acquire a token, and make attempts until one is answered.

A client connection calls `start` and the `client_*` methods. Every path ends in `finish`, which is
harmless when repeated and gives the token back.
"""

from __future__ import annotations

import asyncio
import math
from time import monotonic
from typing import TYPE_CHECKING

from msgspec.structs import replace

from capq.client.claims import Claim
from capq.client.session import NO_USAGE
from capq.config.pools import Timeouts
from capq.frontend import errors, keys, routing
from capq.frontend.attempt import Attempt
from capq.frontend.endpoints import endpoint_of
from capq.frontend.errors import HttpError
from capq.frontend.http import Downstream, Request
from capq.frontend.large_bodies import LARGE_BYTES
from capq.frontend.records import Record
from capq.frontend.retries import Failure
from capq.frontend.timer import Timer
from capq.frontend.uploads import Upload
from capq.protocol.messages import PRIORITIES, Acquire, Outcome, PoolRoute, Refusal, RefusalReason, TenantInfo

if TYPE_CHECKING:
    from capq.frontend.worker import Worker

CLIENT_LEFT = 499  # for metrics only
MODELS_TIMEOUT_S = 3.0  # for the broker's first answer; whoever lists models is usually a person
_ROUTES_TIMEOUT_S = Timeouts().queue
_UNROUTED = PoolRoute()
_ANYONE = TenantInfo(max_priority=PRIORITIES["high"])  # where no key is needed


class Exchange:
    _acquire: Acquire  # once it is routed

    def __init__(self, worker: Worker, client: Downstream, request: Request) -> None:
        self.worker = worker
        self.client = client
        self.request = request
        self.endpoint = endpoint = endpoint_of(request.target, request.fields, worker.root_path)
        self.id = worker.request_id(request)
        self.upload = Upload(worker.bodies, request.length, request.is_websocket or endpoint.is_grpc)
        self.timer = Timer()
        self.pool = _UNROUTED
        self.started_at = monotonic()
        self.queued_s = 0.0
        self.is_well_formed = self.is_client_slow = False
        self._is_read = self._is_finished = self._has_died = False
        self.deadline_s = math.inf  # the longest that the client will wait for a replica to get it
        self.record: Record | None = None
        self._tenant = _ANYONE
        self._asking: asyncio.Task[None] | None = None
        self._claim: Claim | None = None
        self._attempt: Attempt | None = None
        self._tried: tuple[str, ...] = ()
        self._last_error: HttpError | None = None

    # Read.

    def start(self, data: bytes, end: bool) -> None:
        """With as much of the body as came with the head."""
        request, worker = self.request, self.worker
        try:
            if not self.endpoint.route and (answer := worker.own_routes.answer(request, self.endpoint)):
                self._is_finished = True
                return self.client.send(*answer, True)
            if worker.access_log or worker.tracing:
                self.record = Record(self)
            worker.admit(self)
            if (deadline := request.fields.get(b"x-capq-deadline-ms")) is not None:
                self.deadline_s = routing.deadline_s(deadline)
            if end:
                self.upload.add(data, True)
            else:
                self._await_body()
        except HttpError as error:
            return self.fail(error)
        return self.route() if end else self.client_data(data, False)

    def _await_body(self) -> None:
        if self.worker.routes.tenants:
            self._authenticate()  # before a stranger's body takes any memory
        self.upload.check_length(self.request.length or 0)
        if self.request.fields.get(b"expect", b"").lower() == b"100-continue":
            self.client.invite_body()

    def client_data(self, data: bytes, end: bool) -> None:
        if self._is_finished:
            return
        upload = self.upload
        try:
            upload.add(data, end)
        except HttpError as error:
            self.fail(error)
            return
        if self._attempt and self._attempt.is_sending:
            self._attempt.forward_upload()
        elif not (end or upload.has_enough_to_route(self.request, self.endpoint)):
            self.timer.set("body", self.worker.settings.timeouts.body)
        else:
            if not end and upload.held_bytes:
                self.client.pause_upload()
            if not self._is_read:
                self._is_read = True
                self.route()

    def client_gone(self) -> None:
        attempt = self._attempt
        if attempt and attempt.status and attempt.watcher.is_finished():  # SDKs hang up on the last event
            self.finish(attempt.status, attempt.watcher.outcome())
        else:
            self.finish(101 if attempt and attempt.status == 101 else CLIENT_LEFT)

    def client_slow(self, slow: bool) -> None:
        self.is_client_slow, self.timer.started_at = slow, monotonic()
        if self._attempt:
            self._attempt.pause_answer(slow)

    # Route and acquire.

    def route(self) -> None:
        """Called again whenever the routes change, for as long as they cannot tell."""
        routes, endpoint = self.worker.routes, self.endpoint
        try:
            if not routes.is_populated:
                return self._wait_for_routes()
            if routes.tenants:
                self._authenticate()
            if endpoint.lists_models and self._lists_models():
                return None
            if self.upload.held_bytes < LARGE_BYTES:
                self._routed(
                    routing.route(routes, self.request, endpoint, self.upload.peek(), self._tenant), 1
                )
            else:
                self._asking = self.worker.finish_before_exit(self._route_large_body())
        except HttpError as error:
            self.fail(error)
        return None

    def _lists_models(self) -> bool:
        """Says whether we could. If not, a replica is asked."""
        if answer := self.worker.own_routes.models(self.request, self.endpoint, self._tenant):
            self.finish(200)
            self.client.send(*answer, True)
        return answer is not None

    async def _route_large_body(self) -> None:
        if self.timer.name != "routes":
            self.timer.seconds = math.inf
        routes, chunks = self.worker.routes, self.upload.chunks.copy()
        version = routes.version
        try:
            routed = await self.worker.large_bodies.route(self.request, self.endpoint, chunks, self._tenant)
            if routed and routed.pool.name in routes.pools:
                routed.pool = routes.pools[routed.pool.name]
            elif routes.version != version:
                return self.route()
            self._routed(routed, len(chunks))
        except HttpError as error:
            self.fail(error)
        return None

    def _routed(self, routed: routing.Routed | None, chunks_read: int) -> None:
        """Raises HttpError."""
        if routed is None:
            return self._wait_for_routes()
        worker, pool, acquire = self.worker, routed.pool, routed.acquire
        if not self.endpoint.is_plain_route and (self._tenant.name or worker.origins.adds_keys(pool)):
            routing.check_allowed(pool, self.endpoint)
        if routed.new_body:
            self.upload.rewrite(chunks_read, routed.new_body)
        self.pool, self._acquire, self.is_well_formed = pool, acquire, routed.is_well_formed
        acquire.request_id = self.id.decode()
        self.timer.seconds = math.inf  # the queue's timer is the broker's
        if worker.retries.debts:
            worker.retries.earn(pool)
        if routed.is_for_fallback:
            return self._fall_back()
        if pool.outside_router and not acquire.replica and worker.routes.up(pool, acquire.model):
            self._asking = worker.finish_before_exit(self._ask_outside_router())
            return None
        return self._ask(acquire)

    def _authenticate(self) -> None:
        if self._tenant is _ANYONE:
            self._tenant = keys.authenticate(self.worker.routes, self.worker.settings, self.request)

    def _wait_for_routes(self) -> None:
        if self.timer.name != "routes":
            self.timer.set("routes", MODELS_TIMEOUT_S if self.endpoint.lists_models else _ROUTES_TIMEOUT_S)
        self.worker.unrouted[self] = None

    async def _ask_outside_router(self) -> None:
        try:
            body = (
                self.upload.peek() if self.upload.is_complete and self.pool.outside_router_gets_body else b""
            )
            self._acquire.replica = await self.worker.outside_router.choose(self.pool, self.request, body)
        except HttpError as error:
            self.fail(error)
        else:
            self._ask(self._acquire)

    def _ask(self, acquire: Acquire) -> None:
        self._claim = self.worker.driver.acquire(acquire, self._claim_changed, monotonic())

    def _fall_back(self) -> None:
        """A claim that the session never hears of, so that releasing it frees nothing."""
        now = monotonic()
        self._claim = Claim(Acquire(), self._claim_changed, now, replica=self.pool.fallback, granted_at=now)
        self._claim_changed(self._claim)

    def _claim_changed(self, claim: Claim) -> None:
        if claim.refusal:
            self._refused(claim.refusal)
        elif claim.aborted:
            self.fail(HttpError(503, "broker_lost", "the broker is away, and on_broker_loss is abort"))
        elif self.deadline_s < math.inf and self.fail_if_late(monotonic()):
            return
        elif origin := self.worker.origins.get(claim.replica, self.pool):
            self.queued_s += claim.granted_at - claim.asked_at
            if self.record:
                self.record.granted(claim)
            is_tunnel = self.request.is_websocket or origin.speaks_http2
            self._attempt = Attempt(self, claim, origin, self.timer, is_tunnel)
            self._attempt.start()
        else:
            self.retry_or_fail(Failure.UNREACHABLE, errors.replica_failed(claim.replica, "it was removed"))

    def _refused(self, refusal: Refusal) -> None:
        if refusal.reason is not RefusalReason.NO_REPLICA:
            self.fail(errors.refused(refusal))
        elif self.pool.fallback and not (self._acquire.replica or self._acquire.pin):
            self._fall_back()
        elif self._acquire.tokenless and self.pool.when_down == "wait" and not self._tried:
            self._acquire = replace(self._acquire, tokenless=False)  # waiting is done in the queue
            self._ask(self._acquire)
        else:
            self.fail(self._last_error or errors.refused(refusal))

    def first_token(self, claim: Claim, now: float) -> None:
        self.worker.driver.first_token(claim, now)
        self.worker.metrics.samples[self.pool.name].first_tokens_s.append(now - self.started_at)
        if self.record:
            self.record.first_token(now)

    # Try again, or fail.

    def retry(self, failure: Failure, error: HttpError) -> bool:
        """Moves the request to another replica if that is safe, and says whether it did."""
        assert self._claim
        tried = (*self._tried, self._claim.replica)
        # Only inference is safe to repeat, and only once: the request itself may be what kills replicas.
        is_inference = routing.is_exactly_its_route(self.pool, self.endpoint)
        is_unsafe = failure is Failure.DIED and (self._has_died or not is_inference)
        if is_unsafe or not self.upload.is_whole:
            return False
        if not self.worker.retries.allow(self.pool, self._acquire, tried, failure):
            return False
        self._tried, self._last_error = tried, error
        self._has_died |= failure is Failure.DIED
        self._end_attempt(failure.outcome, monotonic())
        self.timer.seconds = math.inf
        self.worker.metrics.retry(self.pool.name)
        self._ask(replace(self._acquire, exclude=tried, waited_s=self.queued_s, is_retry=True))
        return True

    def retry_or_fail(self, failure: Failure, error: HttpError) -> None:
        if not self.retry(failure, error):
            self.fail(error, failure.outcome)

    def check_timers(self, now: float) -> None:
        if self._attempt:
            self._attempt.check_timers(now)
        elif not self.fail_if_late(now) and self.timer.has_run_out(now):
            self.fail(errors.timed_out(self.timer.name, self.timer.seconds))

    def fail_if_late(self, now: float) -> bool:
        if is_late := now - self.started_at >= self.deadline_s:
            self.fail(errors.timed_out("deadline", self.deadline_s))
        return is_late

    def fail(self, error: HttpError, outcome: Outcome = Outcome.UNSPECIFIED) -> None:
        if self._is_finished:
            return
        attempt = self._attempt
        self.worker.metrics.error(self.pool.name, error.code)
        if self.record:
            self.record.summary.error = error.code
        self.finish(error.status, outcome)
        if attempt and attempt.status and self.endpoint.is_grpc:
            self.client.send(None, b"", True, error.trailers())
        elif attempt and attempt.status:
            self.client.send(None, attempt.watcher.error_frame(error), False)
            self.client.abort()
        else:
            self.client.send(*error.answer(self.endpoint.api, self.id), True)

    # Finish.

    def finish(self, status: int, outcome: Outcome = Outcome.UNSPECIFIED) -> None:
        if self._is_finished:
            return
        self._is_finished = True
        worker, now = self.worker, monotonic()
        if self._asking:
            self._asking.cancel()
        samples = worker.metrics.samples[self.pool.name]
        samples.statuses.append(status)
        samples.durations_s.append(now - self.started_at)
        if claim := self._claim:
            if not claim.replica:
                self.queued_s = claim.waited_s(now)
            samples.queue_waits_s.append(self.queued_s)
            self._end_attempt(outcome, now)
        self.upload.drop()
        worker.retire(self)
        if self.record:
            self.record.finished(status, self.pool.name, self._tenant.name, self.queued_s, now)

    def _end_attempt(self, outcome: Outcome, now: float) -> None:
        claim, attempt = self._claim, self._attempt
        assert claim
        self._claim = self._attempt = None
        usage = attempt.watcher.usage() if attempt and attempt.status else NO_USAGE
        if attempt and attempt.stop():
            self.worker.driver.release_soon(claim, outcome, usage)  # after the socket has really closed
        else:
            self.worker.driver.release(claim, outcome, usage)
        if self.record:
            self.record.released(claim, outcome, usage, now)
