"""Answers OpenAI's usage API from the broker's store, with the usage of the tenant that asks."""

from __future__ import annotations

import asyncio
from collections import Counter
from time import time

from capq.admission.request import ClientRequest
from capq.apis.errors import HttpError, malformed
from capq.apis.http import Head, json_answer
from capq.apis.usage_api import UsagePage
from capq.protocol.messages import UsageAnswer, UsageQuery, UsageRow
from capq.session.driver import SessionDriver

MAX_OPEN = 4  # For each tenant. The broker makes few at once, and all workers share those.
TIMEOUT_S = 10.0


class UsageReports:
    """The reports that one worker has asked the broker for."""

    def __init__(self, driver: SessionDriver) -> None:
        self._driver = driver
        self._open: Counter[str] = Counter()

    async def answer(self, request: ClientRequest) -> tuple[Head, bytes]:
        """Gives the page of usage that a request asks for. Raises HttpError."""
        page = UsagePage(request.endpoint.path, request.head.target.partition(b"?")[2], int(time()))
        query = page.query(request.tenant.name)
        head, body = json_answer(page.document(await self._rows(request.tenant.name, query) if query else ()))
        head.headers.append((b"cache-control", b"no-store"))  # One URL has an answer for each tenant.
        return head, body

    async def _rows(self, tenant: str, query: UsageQuery) -> tuple[UsageRow, ...]:
        if self._open[tenant] >= MAX_OPEN:
            raise HttpError(429, "rate_limited", f"a tenant may wait for {MAX_OPEN} reports of usage at once")
        answered: asyncio.Future[UsageAnswer] = asyncio.get_running_loop().create_future()

        def then(answer: UsageAnswer) -> None:
            self._open -= Counter([tenant])  # Only now, since the broker works on after a client has left.
            if not answered.done():
                answered.set_result(answer)

        self._open[tenant] += 1
        self._driver.ask_for_usage(query, then)
        try:
            async with asyncio.timeout(TIMEOUT_S):
                answer = await answered
        except TimeoutError:
            raise HttpError(503, "no_usage", f"the broker gave no report in {TIMEOUT_S:g} s") from None
        if answer.is_invalid:
            raise malformed(answer.error)
        if answer.error:  # Its words may name the store, which is not for a tenant to know.
            cause = "the broker or its store is away or busy, or there is no store"
            raise HttpError(503, "no_usage", f"usage cannot be read now: {cause}")
        return answer.table.rows
