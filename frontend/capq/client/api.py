"""The public client."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from threading import get_ident
from time import monotonic
from typing import Any, Literal, Self

import anyio

from capq.apis import prompts
from capq.apis.body import body_of, model_name
from capq.net.addresses import BROKER_PORT, broker_addresses, replica_url
from capq.net.tls import TlsFiles, broker_files
from capq.protocol.acquires import build_acquire
from capq.protocol.enums import Outcome, RefusalReason
from capq.protocol.keys import key_of
from capq.protocol.messages import PoolRoute, TenantInfo
from capq.session import leases
from capq.session.driver import SessionDriver
from capq.session.grpc_transport import GrpcTransport

_CLOSED = "the client was closed while this call waited"
_FAULTS = {"failed": Outcome.FAILED, "refused": Outcome.REFUSED, "unreachable": Outcome.UNREACHABLE}


class Refused(Exception):
    """The broker's refusal of a request. `reason` is a RefusalReason in lower case, such as queue_full."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason

    def __reduce__(self) -> tuple[type[Refused], tuple[str, str]]:
        """Makes it picklable, since a process pool breaks on an exception that it cannot rebuild."""
        return Refused, (self.reason, str(self))


class Lease:
    """The right to have one request open on the replica at `url`."""

    def __init__(self, driver: SessionDriver, held: leases.OwnLease) -> None:
        info = driver.session.routes.replicas.get(held.replica)
        self.url: str = held.replica
        self.headers: dict[str, str] = dict(info.headers) if info else {}
        """Send these with the request. They may hold the replica's key."""
        if info and info.ranks > 1 and held.rank is not None:
            self.headers["x-data-parallel-rank"] = str(held.rank)
        self.waited_s: float = held.waited_s(held.granted_at)
        self._driver = driver
        self._held = held
        self._outcome: Outcome | None = None
        self._loop, self._thread = asyncio.get_running_loop(), get_ident()

    def first_token(self) -> None:
        """Tells the broker that the prefill is done, which helps it place other requests."""
        if get_ident() != self._thread:
            self._loop.call_soon_threadsafe(self.first_token)
        elif not self._held.decoding and not self._held.released:
            self._driver.first_token(self._held, monotonic())

    def report(self, outcome: Literal["failed", "refused", "unreachable"]) -> None:
        """Reports that the replica was at fault. An exception alone does not, as it may be the caller's."""
        if (fault := _FAULTS.get(_text("outcome", outcome).lower())) is None:
            raise ValueError(f"outcome must be 'failed', 'refused' or 'unreachable', not {outcome!r}")
        self._outcome = fault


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
        tls = TlsFiles(tls_ca, tls_cert, tls_key)
        self._transport = GrpcTransport(
            broker_addresses(broker),
            token or os.environ.get("CAPQ_TOKEN"),
            tls if any(tls) else broker_files(os.environ),
        )
        self._on_broker_loss = on_broker_loss
        self._connect_timeout_s = connect_timeout_s
        self._driver: SessionDriver | None = None

    async def __aenter__(self) -> Self:
        """Opens the session. Raises ConnectionError if no broker answers in time."""
        if self._driver:
            raise RuntimeError("this client is open already; share it without a second `async with`")
        driver = self._driver = SessionDriver(self._transport, self._on_broker_loss, frontend=False)
        self._routes_changed = asyncio.Event()
        driver.on_routes = self._routes_changed.set
        # A task group would wrap the caller's exceptions.
        self._task = asyncio.create_task(driver.connector.run())
        try:
            with anyio.move_on_after(self._connect_timeout_s):
                while not driver.session.routes.is_populated:
                    await self._next_routes()
                return self
            raise ConnectionError(f"no capq broker: {driver.connector.trouble or 'it did not answer'}")
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        driver, self._driver = self._driver, None
        if driver is None:
            return
        self._routes_changed.set()
        for held in list(driver.session.waiting.values()):
            driver.release(held)
            held.listener(held)
        if not driver.session.running:  # Open requests keep their slots until the session expires.
            await driver.connector.leave()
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
        """Waits for a slot, and frees it when the block ends, however it ends. Raises `Refused`.

        `body` is the chat, completions, Responses or Messages request that will be sent. It gives the
        model and prefix affinity; only hashes of it leave this process.
        """
        if (driver := self._driver) is None:
            raise RuntimeError("use the client inside `async with Client(...) as client`")
        if asyncio.get_running_loop() is not self._task.get_loop():
            raise RuntimeError("this client belongs to another event loop; open one for each loop")
        if not isinstance(body, Mapping | None):
            raise TypeError(f"body must be a mapping, not {type(body).__name__}")
        if isinstance(exclude, str):
            raise TypeError("exclude must be a list of URLs, not str")
        tenant, request_id = _text("tenant", tenant), _text("request_id", request_id)
        conversation_key = key_of(_text("conversation", conversation))
        excluded = tuple(replica_url(_text("each of exclude", url)) for url in exclude)
        document = body_of(body or {})
        model = model_name(_text("model", model) or document.model)
        route = await self._find_pool(driver, _text("pool", pool), model)
        account = driver.session.routes.tenants.get(tenant) or TenantInfo(tenant)
        prompt = prompts.describe(document, route.aliases.get(model, model), account.cache_salt)
        acquire = build_acquire(route, account, model, request_id, prompt, conversation_key)
        acquire.exclude, acquire.waits_out_stall = excluded, True
        answered = asyncio.Event()
        held = driver.acquire(acquire, lambda _: answered.set(), monotonic())
        lease, outcome = None, Outcome.UNSPECIFIED
        try:
            await answered.wait()
            if held.refusal:
                raise Refused(held.refusal.reason.name.lower(), held.refusal.message)
            if held.released:
                raise RuntimeError(_CLOSED)
            yield (lease := Lease(driver, held))
            outcome = Outcome.SERVED
        finally:
            driver.release(held, (lease and lease._outcome) or outcome)

    async def _find_pool(self, driver: SessionDriver, name: str, model: str) -> PoolRoute:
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
        if self._driver is None:
            raise RuntimeError(_CLOSED)


def _text(name: str, value: object) -> str:
    """Makes an argument plain text. A value that cannot be encoded would end the stream of all calls."""
    if not isinstance(value, str | None):
        raise TypeError(f"{name} must be a str, not {type(value).__name__}")
    return (value or "").encode(errors="replace").decode()
