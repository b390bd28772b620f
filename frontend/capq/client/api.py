"""The public client."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import Any, Literal, Self

import anyio

from capq.client import prompts
from capq.client.body import body_of, model_name
from capq.client.claims import Claim
from capq.client.driver import SessionDriver
from capq.client.grpc_transport import GrpcTransport
from capq.protocol.addresses import BROKER_PORT, broker_addresses, replica_url
from capq.protocol.keys import key_of
from capq.protocol.messages import LONGEST_NAME, Acquire, Outcome, PoolRoute, RefusalReason
from capq.protocol.tls import TlsFiles


class Refused(Exception):
    """No token will come. `reason` is the protocol's RefusalReason in lower case, such as queue_full."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Lease:
    """The right to have one request open on the replica at `url`."""

    def __init__(self, driver: SessionDriver, claim: Claim) -> None:
        info = driver.session.routes.replicas.get(claim.replica)
        self.url: str = claim.replica
        self.headers: dict[str, str] = dict(info.headers) if info else {}
        """Send these with the request. They may hold the replica's key."""
        if info and info.ranks > 1:
            self.headers["x-data-parallel-rank"] = str(claim.rank)
        self.waited_s: float = claim.waited_s(claim.granted_at)
        self._driver = driver
        self._claim = claim
        self._outcome: Outcome | None = None

    def first_token(self) -> None:
        """Tells the broker that the prefill is done, which helps it place other requests."""
        if not self._claim.decoding and not self._claim.released:
            self._driver.first_token(self._claim, monotonic())

    def report(self, outcome: Literal["failed", "refused", "unreachable"]) -> None:
        """Blames the replica. An exception alone does not, since it may be the caller's own."""
        self._outcome = Outcome[outcome.upper()]


class Client:
    """A session with a broker. Use it with `async with`, on one asyncio event loop."""

    def __init__(
        self,
        broker: str = f"127.0.0.1:{BROKER_PORT}",
        *,
        token: str | None = None,
        on_broker_loss: Literal["share", "wait"] = "share",
        connect_timeout_s: float = 10.0,
        tls_ca: str = "",
        tls_cert: str = "",
        tls_key: str = "",
    ) -> None:
        if on_broker_loss not in ("share", "wait"):
            raise ValueError(f"on_broker_loss must be 'share' or 'wait', not {on_broker_loss!r}")
        self._transport = GrpcTransport(
            broker_addresses(broker),
            token or os.environ.get("CAPQ_TOKEN"),
            TlsFiles(tls_ca, tls_cert, tls_key),
        )
        self._on_broker_loss = on_broker_loss
        self._connect_timeout_s = connect_timeout_s
        self._driver: SessionDriver | None = None

    async def __aenter__(self) -> Self:
        """Raises ConnectionError if no broker answers in time."""
        driver = self._driver = SessionDriver(self._transport, self._on_broker_loss, frontend=False)
        self._routes_changed = asyncio.Event()
        driver.on_routes = self._routes_changed.set
        self._task = asyncio.create_task(driver.run())  # a task group would wrap the caller's exceptions
        try:
            with anyio.move_on_after(self._connect_timeout_s):
                while not driver.session.routes.is_populated:
                    await self._next_routes()
                return self
            raise ConnectionError(f"no capq broker: {driver.trouble or 'it did not answer'}")
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        driver, self._driver = self._driver, None
        if driver is None:
            return
        for claim in list(driver.session.waiting.values()):
            driver.release(claim)
            claim.listener(claim)
        if not driver.session.running:  # else their tokens return when the session expires
            await driver.leave()
        self._task.cancel()
        with anyio.CancelScope(shield=True), suppress(asyncio.CancelledError):
            await self._task

    @asynccontextmanager
    async def acquire(
        self,
        *,
        pool: str | None = None,
        model: str | None = None,
        body: Mapping[str, Any] | None = None,
        conversation: str | None = None,
        exclude: Iterable[str] = (),
        request_id: str = "",
        tenant: str = "",
    ) -> AsyncIterator[Lease]:
        """Waits for a token, and frees it when the block ends, however it ends. Raises `Refused`.

        `body` is the chat, completions, Responses or Messages request that will be sent. It gives the
        model and prefix affinity; only hashes of it leave this process.
        """
        if (driver := self._driver) is None:
            raise RuntimeError("use the client inside `async with Client(...) as client`")
        document = body_of(body or {})
        model = model_name(model or document.model)
        route = await self._find_pool(driver, pool, model)
        acquire = Acquire(
            pool=route.name,
            model=route.aliases.get(model, model),
            request_id=request_id[:LONGEST_NAME].encode(errors="replace").decode(),
            conversation=key_of(conversation or ""),
            exclude=tuple(map(replica_url, exclude)),
        )
        known = driver.session.routes.tenants.get(tenant)
        prompts.describe(document, acquire, known.cache_salt if known else 0)
        acquire.tenant, acquire.priority = tenant, known.priority if known else 0
        answered = asyncio.Event()
        claim = driver.acquire(acquire, lambda _: answered.set(), monotonic())
        lease, outcome = None, Outcome.UNSPECIFIED
        try:
            await answered.wait()
            if claim.refusal:
                raise Refused(claim.refusal.reason.name.lower(), claim.refusal.message)
            if claim.released:
                raise RuntimeError("the client was closed while this call waited")
            yield (lease := Lease(driver, claim))
            outcome = Outcome.SERVED
        finally:
            driver.release(claim, (lease and lease._outcome) or outcome)

    async def _find_pool(self, driver: SessionDriver, name: str | None, model: str) -> PoolRoute:
        routes = driver.session.routes
        while True:
            pools = list(routes.pools.values())
            if route := routes.pools.get(name) if name else routes.choose(pools, model):
                return route
            if name or not routes.is_starting(pools):
                cause = f"there is no pool {name!r}" if name else f"no pool lists the model {model!r}"
                known = ", ".join(routes.pools) or "none"
                raise Refused(RefusalReason.UNKNOWN_POOL.name.lower(), f"{cause}; the pools are: {known}")
            await self._next_routes()

    async def _next_routes(self) -> None:
        self._routes_changed.clear()
        await self._routes_changed.wait()
