"""One request's admission: authenticate it, route it, and acquire a token for each of its legs."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Protocol

from msgspec.structs import replace

from capq.admission import catalog, keys, routing
from capq.admission.admission import Admission
from capq.admission.bodies import RequestBody
from capq.apis import errors
from capq.apis.endpoints import Endpoint
from capq.apis.errors import HttpError
from capq.apis.http import Head, Request
from capq.apis.parsing import BodySummary, summarize
from capq.protocol.messages import NO_USAGE, Acquire, Outcome, PoolRoute, Refusal, RefusalReason, Usage
from capq.session.leases import Lease

LARGE_BODY_BYTES = 2 << 20  # Parsing more on the event loop would stall other streams.

_UNROUTED = PoolRoute()
_UNREAD = BodySummary()


class TicketListener(Protocol):
    def routed(self) -> None:
        """The pool is known, and the wait for a token begins."""

    def granted(self, lease: Lease) -> None: ...

    def answered(self, head: Head, body: bytes) -> None:
        """capq knows the answer itself, so no replica is needed."""

    def fail(self, error: HttpError) -> None: ...


class Ticket:
    """Holds at most one lease at a time. Between `submit` and `close` it reports to its listener."""

    _listener: TicketListener
    acquire: Acquire  # Set once it is routed.

    def __init__(
        self, admission: Admission, request: Request, endpoint: Endpoint, body: RequestBody, request_id: str
    ) -> None:
        self.tenant = keys.ANYONE
        self.pool = _UNROUTED
        self.summary = _UNREAD
        self.lease: Lease | None = None
        self.tried: tuple[str, ...] = ()  # The replicas that it has moved away from.
        self.queued_s = 0.0  # Over all its leases that have been granted or given up.
        self._admission = admission
        self._driver = admission.driver
        self._routes = admission.driver.session.routes
        self._request = request
        self._endpoint = endpoint
        self._body = body
        self._request_id = request_id
        self._task: asyncio.Task[None] | None = None
        self._last_error: HttpError | None = None
        self._is_submitted = False

    @property
    def awaits_routes(self) -> bool:
        return self._route in self._admission.awaiting_routes

    @property
    def has_other_replica(self) -> bool:
        """Whether a replica that it has not tried is up for it."""
        pool, tried = self._routes.pools.get(self.pool.name), (*self.tried, self.lease and self.lease.replica)
        return pool is not None and any(url not in tried for url in self._routes.up(pool, self.acquire.model))

    def authenticate(self) -> None:
        """Finds the tenant, if the routes say that there are any. Raises HttpError."""
        if self._routes.tenants and self.tenant is keys.ANYONE:
            self.tenant = keys.authenticate(self._routes, self._admission.settings, self._request)

    def submit(self, listener: TicketListener) -> None:
        """Starts the admission, once enough of the body has come."""
        self._listener, self._is_submitted = listener, True
        self._route()

    def move(self, error: HttpError) -> None:
        """Asks for another replica than the last. If there is none, the request fails with `error`."""
        self._last_error = error
        self._ask(replace(self.acquire, exclude=self.tried, waited_s=self.queued_s, is_retry=True))

    def release(self, outcome: Outcome, usage: Usage = NO_USAGE, *, after_close: bool = False) -> None:
        """Gives up its lease. With `after_close`, that waits until a socket that is closing has closed."""
        lease, self.lease = self.lease, None
        assert lease
        if lease.replica:
            self.tried += (lease.replica,)
        else:
            self.queued_s = lease.waited_s(monotonic())
        (self._driver.release_soon if after_close else self._driver.release)(lease, outcome, usage)

    def close(self) -> None:
        """Stops routing. Its lease, if it has one, is the caller's to release."""
        if self._is_submitted:
            self._is_submitted = False
            del self._listener  # The cycle would wait for the garbage collector.
            self._admission.awaiting_routes.pop(self._route, None)
            if self._task:
                self._task.cancel()

    def _route(self) -> None:
        """Routes the request, or parks it until the routes change if they cannot tell yet."""
        routes, request, endpoint = self._routes, self._request, self._endpoint
        if not self._is_submitted:
            return None
        try:
            if not routes.is_populated:
                return self._await_routes()
            self.authenticate()
            if catalog.lists_models(endpoint) and (
                listing := catalog.answer(routes, request, endpoint, self.tenant)
            ):
                return self._listener.answered(*listing)
            if self.summary is _UNREAD and self._body.held_bytes and routing.reads_body(routes, endpoint):
                return self._read_body()
            pool = routing.find_pool(routes, request, endpoint, self.summary.model, self.tenant)
            if pool is None:
                return self._await_routes()
            if self.summary.model in pool.aliases and not self.summary.rewritten:
                return self._read_body(new_model=pool.aliases[self.summary.model])
            self.acquire = routing.acquire_for(
                routes, pool, request, endpoint, self.summary, self.tenant, self._request_id
            )
        except HttpError as error:
            return self._listener.fail(error)
        self.pool = pool
        self._listener.routed()
        return self._ask_first()

    def _await_routes(self) -> None:
        self._admission.awaiting_routes[self._route] = None

    def _read_body(self, new_model: str = "") -> None:
        """Summarizes the body, and then routes again. Raises HttpError."""
        question = self._endpoint.generates, self.tenant.cache_salt, new_model
        if self._body.held_bytes < LARGE_BODY_BYTES:
            self._body_read(summarize(self._body.peek(), *question), 1)
            return
        chunks = self._body.chunks.copy()

        async def read_elsewhere() -> None:
            self._body_read(await self._admission.summarize_large(chunks, *question), len(chunks))

        self._start(read_elsewhere)

    def _body_read(self, summary: BodySummary, chunk_count: int) -> None:
        if summary.rewritten:
            self._body.rewrite(chunk_count, summary.rewritten)
            summary.model = self.summary.model  # The pool was chosen by the alias.
        self.summary = summary
        self._route()

    def _start(self, step: Callable[[], Awaitable[None]]) -> None:
        async def run() -> None:
            try:
                await step()
            except HttpError as error:
                self._listener.fail(error)

        self._task = self._admission.start_task(run())

    def _ask_first(self) -> None:
        pool, acquire = self.pool, self.acquire
        if routing.is_for_fallback(pool, self._request, self._endpoint):
            self._fall_back()
        elif pool.outside_router and not acquire.replica and self._routes.up(pool, acquire.model):
            self._start(self._ask_outside_router)
        else:
            self._ask(acquire)

    async def _ask_outside_router(self) -> None:
        body = self._body.peek() if self._body.is_complete and self.pool.outside_router_gets_body else b""
        self.acquire.replica = await self._admission.ask_outside_router(self.pool, self._request, body)
        self._ask(self.acquire)

    def _ask(self, acquire: Acquire) -> None:
        self.lease = self._driver.acquire(acquire, self._lease_changed, monotonic())

    def _fall_back(self) -> None:
        """Grants the pool's fallback server. The session does not hold this lease, so it takes no token."""
        now = monotonic()
        self.lease = Lease(self.acquire, self._lease_changed, now, self.pool.fallback, granted_at=now)
        self._listener.granted(self.lease)

    def _lease_changed(self, lease: Lease) -> None:
        if lease.refusal:
            self._refused(lease.refusal)
        elif lease.aborted:
            self._listener.fail(
                HttpError(503, "broker_lost", "the broker is away, and on_broker_loss is abort")
            )
        else:
            self.queued_s += lease.granted_at - lease.asked_at
            self._listener.granted(lease)

    def _refused(self, refusal: Refusal) -> None:
        acquire = self.acquire
        if refusal.reason is not RefusalReason.NO_REPLICA:
            self._listener.fail(errors.refused(refusal))
        elif self.pool.fallback and not (acquire.replica or acquire.pin):
            self._fall_back()
        elif acquire.tokenless and self.pool.when_down == "wait" and not self.tried:
            self.acquire = replace(acquire, tokenless=False)  # Only a request for a token can queue.
            self._ask(self.acquire)
        else:
            self._listener.fail(self._last_error or errors.refused(refusal))
