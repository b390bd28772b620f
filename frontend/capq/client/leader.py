"""Finds the broker that leads, by asking all at once: a silent one must not hold up the others."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

import anyio
import anyio.to_thread
import grpc
from anyio.abc import TaskGroup

from capq.client.driver import BrokerUnavailable
from capq.protocol.channels import (
    HEALTH_CHECK,
    SERVING,
    WHETHER_IT_LEADS,
    Endpoint,
    connect_failure,
    endpoints_of,
)
from capq.protocol.closing import closing
from capq.protocol.leadership import broker_id, rivalry
from capq.protocol.tls import TlsFiles

SEARCH_S = 3.0
ASK_EVERY_S = 0.1
RIVALS_S = 1.0

log = logging.getLogger(__name__)

_looks_for_rivals: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly


async def find_leader(addresses: Sequence[str], tls: TlsFiles) -> Endpoint:
    """Raises BrokerUnavailable: at once if no broker can be reached, else once no election has come soon."""
    with anyio.move_on_after(SEARCH_S):
        async with anyio.create_task_group() as tasks:
            search = _Search(addresses, tls, tasks)
    if search.leader:
        if len(search.asked) > 1:
            look = asyncio.create_task(_look_for_rivals(addresses, tls))  # the session must not wait for it
            _looks_for_rivals.add(look)
            look.add_done_callback(_looks_for_rivals.discard)
        return search.leader
    raise BrokerUnavailable("; ".join(search.causes()))


async def _look_for_rivals(addresses: Sequence[str], tls: TlsFiles) -> None:
    """They are asked twice, since a handover may look like two leaders."""
    if rivalry(await _leaders(addresses, tls)) and (warning := rivalry(await _leaders(addresses, tls))):
        _warn_once(warning)


@lru_cache(maxsize=1)
def _warn_once(warning: str) -> None:
    log.warning("%s", warning)


async def _leaders(addresses: Sequence[str], tls: TlsFiles) -> dict[str, str]:
    """Their targets, by their ids."""
    leaders = {}

    async def resolve(address: str) -> None:
        with suppress(OSError):
            for endpoint in await anyio.to_thread.run_sync(endpoints_of, address, abandon_on_cancel=True):
                tasks.start_soon(ask, endpoint)

    async def ask(endpoint: Endpoint) -> None:
        with suppress(OSError, grpc.aio.AioRpcError):
            channel = endpoint.channel(grpc.aio, tls)
            async with closing(channel):
                check = channel.unary_unary(HEALTH_CHECK)(WHETHER_IT_LEADS)
                if await check == SERVING:
                    leaders[broker_id(await check.trailing_metadata())] = endpoint.target

    with anyio.move_on_after(RIVALS_S):
        async with anyio.create_task_group() as tasks:
            for address in addresses:
                tasks.start_soon(resolve, address)
    return leaders


class _Search:
    def __init__(self, addresses: Sequence[str], tls: TlsFiles, tasks: TaskGroup) -> None:
        self.leader: Endpoint | None = None
        self._tls = tls
        self._tasks = tasks
        self._failures: dict[Endpoint, str] = {}
        self._standbys: set[Endpoint] = set()
        self.asked = {Endpoint(address, "") for address in addresses}  # a name stands in until it resolves
        for name in self.asked:
            tasks.start_soon(self._resolve, name)

    def causes(self) -> list[str]:
        def cause(endpoint: Endpoint) -> str:
            if endpoint in self._standbys:
                return f"{endpoint.name} stands by"
            return self._failures.get(endpoint, f"{endpoint.name} does not answer")

        return sorted(set(map(cause, self.asked)))

    async def _resolve(self, name: Endpoint) -> None:
        try:
            found = await anyio.to_thread.run_sync(endpoints_of, name.name, abandon_on_cancel=True)
        except OSError as error:
            return self._failed(name, f"cannot connect to {name.name} ({error.strerror})")
        self.asked = self.asked - {name} | set(found)
        for endpoint in found:
            self._tasks.start_soon(self._keep_asking, endpoint)
        return None

    async def _keep_asking(self, endpoint: Endpoint) -> None:
        try:
            channel = endpoint.channel(grpc.aio, self._tls)
        except OSError as error:
            return self._failed(endpoint, f"the TLS files for it cannot be read: {error}")
        async with closing(channel):
            while not await self._leads(endpoint, channel):
                await anyio.sleep(ASK_EVERY_S)
            self.leader = self.leader or endpoint
            self._tasks.cancel_scope.cancel()
        return None

    async def _leads(self, endpoint: Endpoint, channel: grpc.aio.Channel) -> bool:
        check: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(HEALTH_CHECK)
        try:
            answer = await check(WHETHER_IT_LEADS)
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.UNAVAILABLE and any(self._tls):
                cause = f"cannot connect to {endpoint.name} with TLS ({connect_failure(error.details())})"
            elif error.code() is grpc.StatusCode.UNAVAILABLE:
                cause = f"cannot connect to {endpoint.name}"
            else:
                cause = f"{endpoint.name} is no capq broker, and said: {error.details()}"
            self._failed(endpoint, cause)
            return False
        self._failures.pop(endpoint, None)
        self._standbys.add(endpoint)
        return answer == SERVING

    def _failed(self, endpoint: Endpoint, cause: str) -> None:
        self._standbys.discard(endpoint)
        self._failures[endpoint] = cause
        if self._failures.keys() >= self.asked:
            self._tasks.cancel_scope.cancel()
