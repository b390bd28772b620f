"""One request's admission: authenticate it, route it, and acquire a token for each of its legs."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from time import monotonic
from typing import Protocol

from msgspec.structs import replace

from capq.admission import catalog, edits, keys, paths, routing
from capq.admission.admission import Admission
from capq.admission.bodies import Owner, RequestBody
from capq.apis import errors
from capq.apis.editing import Edit
from capq.apis.endpoints import Endpoint
from capq.apis.errors import HttpError
from capq.apis.http import Head, Request, without
from capq.apis.parsing import ENCODINGS, BodyQuery, BodySummary, summarize
from capq.config.frontend import OPEN_FRONTEND
from capq.protocol.messages import (
    NO_REMARKS,
    NO_USAGE,
    RESUMING_PRIORITY,
    Acquire,
    Outcome,
    PoolRoute,
    Refusal,
    RefusalReason,
    Rejection,
    Remarks,
    ReplicaInfo,
    Usage,
)
from capq.session.leases import Lease

# Parsing more bytes, or more JSON values, on the event loop would stall other streams.
LARGE_BODY_BYTES, MANY_VALUES = 2 << 20, 50_000

_UNROUTED = PoolRoute()
_UNREAD = BodySummary()


class TicketListener(Protocol):
    def needs_whole_body(self) -> None:
        """The start of the body is not enough. The ticket is to be submitted again with all of it."""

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
        self.endpoint = endpoint  # It is refined once the engines behind its path are known.
        self.is_known_route = False  # It is a route of an API or an engine, under its pool's prefix.
        self.summary = _UNREAD
        self.hides_usage = False  # The answer's usage was asked for by capq, and not by the client.
        self.lease: Lease | None = None
        self.tried: tuple[str, ...] = ()  # The replicas that it has moved away from.
        self.queued_s = 0.0  # Over all its leases that have been granted or given up.
        self._admission = admission
        self._driver = admission.driver
        self._routes = admission.driver.session.routes
        self.request = request
        self._is_edited = False
        self.body = body
        self._request_id = request_id
        self._task: asyncio.Task[object] | None = None
        self._last_error: HttpError | None = None
        self._is_submitted = False

    @property
    def awaits_routes(self) -> bool:
        return self._route in self._admission.awaiting_routes

    def other_replicas(self, *, prefilling: bool = False) -> list[ReplicaInfo]:
        """Lists the replicas that are up for it and that it has not tried, or those that could prefill it."""
        routes, lease = self._routes, self.lease
        tried = (
            *self.acquire.exclude,
            *self.tried,
            lease and (lease.prefill or lease if prefilling else lease).replica,
        )
        pool = routes.pools.get(self.pool.name)
        urls = routes.up(pool, self.acquire.model, prefilling=prefilling) if pool else ()
        return [routes.replicas[url] for url in urls if url not in tried]

    def authenticate(self) -> None:
        """Finds the tenant, if the routes say that there are any. Raises HttpError."""
        if self._routes.tenants and self.tenant is keys.ANYONE and not self.request.is_preflight:
            self.tenant = keys.authenticate(self._routes, self._admission.settings, self.request)
        self.body.owner = Owner(routing.priority_of(self.request, self.tenant), self.tenant.name)

    def submit(self, listener: TicketListener) -> None:
        """Starts the admission, once enough of the body has come."""
        self._listener, self._is_submitted = listener, True
        self._route()

    def move(
        self, error: HttpError, *, avoid: Iterable[str], doubted: str, resumes: bool, has_prefill: bool
    ) -> None:
        """Asks for a replica that it has not tried. If there is none, the request fails with `error`."""
        self._last_error = error
        acquire = self.acquire = replace(self.acquire, exclude=(*self.acquire.exclude, *avoid), is_retry=True)
        if resumes:
            acquire.priority = RESUMING_PRIORITY
        exclude, splits = (*acquire.exclude, *self.tried), acquire.splits and not has_prefill
        self._ask(replace(acquire, exclude=exclude, waited_s=self.queued_s, doubted=doubted, splits=splits))

    def release(
        self,
        outcome: Outcome,
        usage: Usage = NO_USAGE,
        remarks: Remarks = NO_REMARKS,
        *,
        after_close: bool = False,
    ) -> None:
        """Gives up its lease. With `after_close`, that waits until a socket that is closing has closed."""
        (self._driver.release_soon if after_close else self._driver.release)(
            self.take_lease(), outcome, usage, remarks
        )

    def take_lease(self) -> Lease:
        """Gives its lease to the caller, who must release it."""
        lease, self.lease = self.lease, None
        assert lease
        if lease.replica:
            self.tried += (lease.replica,)
        else:
            self.queued_s = lease.waited_s(monotonic())
        return lease

    def report_rejection(self, status: int, error_code: str, arrived_at: float) -> None:
        """Tells the broker of a request that has ended without a lease."""
        now, names = monotonic(), (self._request_id, self.pool.name, self.summary.model, self.tenant.name)
        self._driver.session.rejected(Rejection(*names, status, error_code, now - arrived_at), now)

    def close(self) -> None:
        """Stops routing. Its lease, if it has one, is the caller's to release."""
        if self._is_submitted:
            self._is_submitted = False
            del self._listener  # The cycle would wait for the garbage collector.
            self._admission.awaiting_routes.pop(self._route, None)
            if self._task:
                self._task.cancel()

    def _route(self) -> None:
        """Takes the request as far as it can. A step that must wait has this called again when it is done."""
        try:
            if not (self._is_submitted and self._read_head() and self._read_model()):
                return
            pool = routing.find_pool(
                self._routes, self.request, self.endpoint, self.summary.model, self.tenant
            )
            if pool is None:
                self._await_routes()
            elif self._prepare_for(pool):
                self.pool, self.is_known_route = pool, self.endpoint.is_route_under(pool.route_prefix)
                self._listener.routed()
                self._ask_first()
        except HttpError as error:
            self._listener.fail(error)

    # Each of these steps says whether the next may follow now.

    def _read_head(self) -> bool:
        routes, request = self._routes, self.request
        if not routes.is_populated:
            self._await_routes()
            return False
        self.authenticate()
        self.endpoint = paths.with_engine_routes(routes, request, self.endpoint)
        if listing := catalog.answer(routes, request, self.endpoint, self.tenant):
            self._listener.answered(*listing)
        return listing is None

    def _read_model(self) -> bool:
        routes, endpoint, body = self._routes, self.endpoint, self.body
        if body.is_duplex or not body.received_bytes:
            self.summary = BodySummary(model=routing.model_in_query(self.request))
            return True
        if self.summary is _UNREAD and routing.reads_body(routes, endpoint) and not self._read_body():
            return False
        if not body.is_complete and routing.needs_whole_body(routes, endpoint, self.summary, self.tenant):
            self.summary = _UNREAD
            self._listener.needs_whole_body()
            return False
        if not self.summary.is_readable and routing.model_decides_pool(routes, endpoint):
            raise errors.malformed("the pool depends on the model, and the body is no JSON object or form")
        return True

    def _prepare_for(self, pool: PoolRoute) -> bool:
        """Checks and edits the request, and builds its acquire."""
        routes, request, endpoint, tenant = self._routes, self.request, self.endpoint, self.tenant
        facts = routes.facts(pool)
        if facts.adds_keys and not routes.tenants and self._admission.settings.lets_anyone_in:
            raise HttpError(403, "open_frontend", OPEN_FRONTEND)
        is_refused = paths.is_guarded(pool, facts, tenant) and not paths.is_allowed(pool, request, endpoint)
        if (is_refused or tenant.name) and not facts.engines and routes.is_starting([pool]):
            self._await_routes()  # Its engine has routes of its own, and may take a cache salt.
            return False
        if is_refused:
            raise paths.not_allowed(pool)
        if self.summary.size and not self._is_edited:
            self._is_edited = True
            if edit := edits.body_edit(routes, pool, endpoint, self.summary, tenant):
                self.hides_usage = "stream_options" in edit.added
                if not self._read_body(edit):
                    return False
        edits.edit_headers(pool, request, endpoint, tenant)
        self.acquire = routing.acquire_for(
            routes, pool, request, endpoint, self.summary, tenant, self._request_id
        )
        return True

    def _await_routes(self) -> None:
        self._admission.awaiting_routes[self._route] = None

    def _read_body(self, edit: Edit | None = None) -> bool:
        """Summarizes the body, after an edit if there is one. Raises HttpError."""
        body, encoding = self.body, self.request.fields.get(b"content-encoding", b"").lower()
        if encoding not in ENCODINGS:
            if self.tenant.name and self.endpoint.takes_slot:
                raise HttpError(415, "content_encoding", "a body's Content-Encoding must be gzip or deflate")
            encoding = b""  # Engines ignore the header, so they would take a plain body that has it.
        hashes = self.endpoint.generates and (not edit or bool(edit.model))
        query = BodyQuery(hashes, self.tenant.cache_salt, encoding, edit)
        if not encoding and body.held_bytes < LARGE_BODY_BYTES:
            data = body.peek()
            if len(data) < 2 * MANY_VALUES or sum(map(data.count, b",[{")) < MANY_VALUES:
                self._body_read(summarize(data, query), 1)
                return True
        chunks = body.chunks.copy()

        async def read_elsewhere() -> None:
            self._body_read(await self._admission.summarize_large(chunks, query), len(chunks))
            self._route()

        self._start(read_elsewhere)
        return False

    def _body_read(self, summary: BodySummary, chunk_count: int) -> None:
        if summary.edited:
            self.body.rewrite(chunk_count, summary.edited)
            self.request.headers = without(self.request.headers, [b"content-encoding"])
            self.summary.prompt = summary.prompt or self.summary.prompt  # An alias shares its model's cache.
        else:
            self.summary = summary

    def _start(self, step: Callable[[], Awaitable[None]]) -> None:
        async def run() -> None:
            try:
                await step()
            except HttpError as error:
                self._listener.fail(error)

        self._task = self._admission.start_task(run())

    def _ask_first(self) -> None:
        pool, acquire = self.pool, self.acquire
        if routing.is_for_fallback(pool, self.request, self.endpoint):
            self._fall_back()
        elif pool.outside_router and not acquire.replica and self._routes.up(pool, acquire.model):
            self._start(self._ask_outside_router)
        else:
            self._ask(acquire)

    async def _ask_outside_router(self) -> None:
        body = self.body.peek() if self.body.is_complete and self.pool.outside_router_gets_body else b""
        self.acquire.replica = await self._admission.ask_outside_router(self.pool, self.request, body)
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
        elif not self.is_known_route and self._reaches_control_route(lease):
            self._listener.fail(paths.not_allowed(self.pool))
        elif not lease.prefill and self._lacks_prefill(lease):
            self._driver.release(lease, remarks=Remarks(continues=True))
            self.acquire = replace(self.acquire, splits=True)
            self.queued_s += lease.granted_at - lease.asked_at
            self._ask(replace(lease.acquire, splits=True, waited_s=self.queued_s))
        else:
            self.queued_s += lease.granted_at - lease.asked_at
            self._listener.granted(lease)

    def _lacks_prefill(self, lease: Lease) -> bool:
        """Finds a request that queued before the engines had told their roles, and that must be split."""
        routes = self._routes
        return (
            routes.needs_prefiller(lease.replica)
            and not (lease.acquire.splits or lease.acquire.pin)
            and routing.may_split(
                routes, routes.pools.get(self.pool.name, self.pool), self.request, self.endpoint, self.summary
            )
        )

    def _reaches_control_route(self, lease: Lease) -> bool:
        """Checks the path again, since the request may have queued before any engine was known."""
        routes, request = self._routes, self.request
        if self.pool.trust_clients or not ((info := routes.replicas.get(lease.replica)) and info.engine):
            return False
        return not paths.is_allowed(
            self.pool, request, paths.with_engine_routes(routes, request, self.endpoint)
        )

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
