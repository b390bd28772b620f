"""One try of one line: an ordinary exchange, whose client is in this process."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from enum import Enum, auto
from functools import partial

from capq.admission.keys import ANYONE
from capq.apis.dialect import PLAIN, Dialect
from capq.apis.endpoints import endpoint_of
from capq.apis.errors import NO_CREDIT, HttpError
from capq.apis.http import BUSY, Head, Headers, Request
from capq.batches.layout import Batch
from capq.frontend.exchange import Exchange, Services
from capq.session.state import SessionState

MAX_ANSWER_BYTES = 64 << 20


def knows_all_keys(session: SessionState) -> bool:
    """Says whether the routes are current. A worker that is cut off may get a newer tenant's batch."""
    return session.in_touch and not session.routes.lacks_tenants


class Verdict(Enum):
    FINAL = auto()  # Its answer is the line's result.
    BUSY = auto()  # Nothing was wrong with the line, so it may be tried for as long as its batch lasts.
    BROKEN = auto()  # A replica failed while it had the line, which may have been the cause.


class Attempt:
    """Stands in for the client of a line's exchange, and collects the answer."""

    def __init__(self) -> None:
        self.head = Head(0, [])
        self.body = b""
        self.is_limited = False  # capq itself has refused it, for its tenant's limits.
        self._pieces: list[bytes] = []
        self._size = 0
        self._has_failed_run = False
        self._exchange: Exchange | None = None
        self._ended = asyncio.Event()

    @property
    def is_running(self) -> bool:
        """Whether it has a slot, or an answer that has not been looked at."""
        return self._exchange is not None and (self._exchange.has_slot or self._ended.is_set())

    @property
    def verdict(self) -> Verdict:
        status = self.head.status
        if (status < 500 and status not in (408, 429)) or status == 501 or NO_CREDIT.encode() in self.body:
            return Verdict.FINAL
        is_untaken = status in BUSY or status == 408 or b'"replica_failed"' in self.body
        return Verdict.BUSY if is_untaken and not self._has_failed_run else Verdict.BROKEN

    @property
    def retry_after_s(self) -> float:
        with suppress(ValueError):
            return int(dict(self.head.headers).get(b"retry-after-ms", b"")) / 1000
        return 0.0

    async def run(self, services: Services, batch: Batch, request_id: str, body: bytes) -> None:
        session = services.admission.driver.session
        if not (tenant := session.routes.tenants.get(batch.tenant) if batch.tenant else ANYONE):
            cause = f"the tenant {batch.tenant!r} is no longer known"
            return self._fail(HttpError(401 if knows_all_keys(session) else 503, "unknown_tenant", cause))
        headers = [(b"content-type", b"application/json"), (b"x-capq-priority", b"batch")]
        fields = dict(headers) | {b"x-request-id": request_id.encode()}
        target = services.root_path + (batch.prefix + batch.endpoint).encode("latin-1")
        note_error = partial(self._note_error, endpoint_of(target, fields, services.root_path).dialect)
        exchange = Exchange(services, self, Request(b"POST", target, headers, fields, len(body)), note_error)
        self._exchange = exchange
        try:
            exchange.begin_line(tenant, batch.key_id, body)
            await self._ended.wait()
        finally:
            self._has_failed_run |= exchange.has_failed_run
            self._exchange = None
            exchange.client_gone()  # It does nothing once the exchange has ended.
        return None

    def _note_error(self, dialect: Dialect, error: HttpError) -> tuple[HttpError, Dialect]:
        """Sees only capq's own errors. A replica's 429 may have the same body."""
        self.is_limited = error.code == "rate_limited"
        return error, dialect

    def _fail(self, error: HttpError) -> None:
        if not self._ended.is_set():
            self.head, self.body = PLAIN.error_answer(error)
            self._ended.set()

    # Downstream

    def start(self, head: Head) -> None:
        if not self._ended.is_set():
            self.head = head

    def data(self, data: bytes) -> None:
        self._size += len(data)
        if self._size > MAX_ANSWER_BYTES:
            self._fail(HttpError(413, "answer_too_large", f"an answer may have {MAX_ANSWER_BYTES:,} bytes"))
        else:
            self._pieces.append(data)

    def end(self, data: bytes, trailers: Headers | None = None) -> None:
        self.data(data)
        if not self._ended.is_set():
            self.body, self._pieces = b"".join(self._pieces), []
            self._ended.set()

    def abort(self) -> None:
        self._has_failed_run = True
        self._fail(HttpError(502, "replica_failed", "the answer broke off"))

    def invite_body(self) -> None: ...

    def pause_upload(self) -> None: ...

    def resume_upload(self) -> None: ...
