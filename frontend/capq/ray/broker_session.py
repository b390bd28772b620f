"""A router's session with the broker."""

from __future__ import annotations

import asyncio
import contextvars
import copy
import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic

import anyio

from capq.net.brokers import BrokerAddress
from capq.net.tls import TlsFiles
from capq.protocol.enums import Outcome
from capq.protocol.messages import Acquire
from capq.ray.registration import Registration
from capq.session.connector import TICK_S, BrokerUnavailable, Receive, Send
from capq.session.driver import SessionDriver
from capq.session.grpc_transport import GrpcTransport
from capq.session.leases import OwnLease

REPAIR_S = 1.0

log = logging.getLogger(__name__)


class BrokerSession:
    """Keeps a router's session open and its pool registered.

    `away` is set once the broker has been out of touch for `grace_s`, and `present` at all other times.
    """

    def __init__(
        self, addresses: Sequence[str], secret: str, tls: TlsFiles, registration: Registration, grace_s: float
    ) -> None:
        self.registration = registration
        self.away, self.present = asyncio.Event(), asyncio.Event()
        self.present.set()
        self._transport = GrpcTransport(addresses, secret, tls)
        self._leader: BrokerAddress | None = None
        self._secret, self._tls = secret, tls
        self._grace_s = grace_s
        self._asked_at = -math.inf
        self._closed = asyncio.Event()
        # Ray's replicas enforce their own caps, so a router needs no share, and takes none from frontends.
        self._driver = SessionDriver(self._carry, "wait", frontend=False)
        self._session = self._driver.session
        self._task = asyncio.create_task(self._run(), context=contextvars.Context())

    async def acquire(self, acquire: Acquire, timeout_s: float | None) -> OwnLease:
        """Waits for an answer, the timeout or the broker's absence. The caller must release the lease."""
        answered = asyncio.Event()
        self._asked_at = monotonic()
        lease = self._driver.acquire(copy.copy(acquire), lambda _: answered.set(), self._asked_at)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await answered.wait()
        except BaseException:
            self.release(lease)  # The grant may be here already, or on its way.
            raise
        return lease

    def declare(self, acquire: Acquire, url: str) -> OwnLease:
        """Counts a request that started without the broker, which hears of it as soon as it is back."""
        return self._driver.declare(copy.copy(acquire), url)

    def release(self, lease: OwnLease, outcome: Outcome = Outcome.UNSPECIFIED) -> None:
        self._driver.release(lease, outcome)

    def close(self) -> None:
        """Ends the session once its requests have ended. Any thread may call this."""
        with suppress(RuntimeError):  # The loop may have ended already.
            self._task.get_loop().call_soon_threadsafe(self._closed.set)

    async def _run(self) -> None:
        async with anyio.create_task_group() as tasks:
            for job in (self._driver.connector.run, self._watch_broker, self._keep_registered):
                tasks.start_soon(job)
            await self._closed.wait()
            while self._session.running:
                await anyio.sleep(TICK_S)
            await self._driver.connector.leave()
            tasks.cancel_scope.cancel()

    async def _carry(self, opened: Callable[[Send], Receive]) -> None:
        """Registers the pool and then runs a stream, whose Hello refers to that pool."""
        self._leader = await self._transport.leader()
        await self.registration.send(self._leader, self._secret, self._tls)
        await self._transport.carry(self._leader, opened)

    async def _watch_broker(self) -> None:
        seen_at = monotonic()
        while True:
            if self._session.in_touch:
                seen_at = monotonic()
                self.away.clear()
                self.present.set()
            elif monotonic() - seen_at >= self._grace_s and not self.away.is_set():
                log.warning(
                    "Pool %r uses power of two choices until its broker grants", self.registration.pool
                )
                self.present.clear()
                self.away.set()
                for lease in self._session.waiting.values():
                    lease.listener(lease)
            await anyio.sleep(TICK_S)

    async def _keep_registered(self) -> None:
        while True:
            with anyio.move_on_after(REPAIR_S):
                await self.registration.is_due.wait()
            if not (self._session.stream and self._leader):
                await anyio.sleep(TICK_S)  # The next stream starts with a registration.
            elif self.registration.is_due.is_set() or self._needs_repair():
                try:
                    await self.registration.send(self._leader, self._secret, self._tls)
                except BrokerUnavailable as error:
                    log.warning("%s", error)
                    await anyio.sleep(REPAIR_S)
                    self.registration.is_due.set()

    def _needs_repair(self) -> bool:
        """Says whether the pool was overwritten. An idle router says no, since its own view may be stale."""
        if not self._session.waiting and monotonic() - self._asked_at > REPAIR_S:
            return False
        pool = self._session.routes.pools.get(self.registration.pool)
        return pool is None or set(pool.replicas) != set(self.registration.capacities or pool.replicas)
