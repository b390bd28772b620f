"""Finds the broker that leads. All are asked at once, so that a silent one does not hold up the others.

This module uses plain asyncio, because importing anyio would slow the start of `capq status`.
"""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field
from threading import Thread

from grpc_health.v1.health_pb2 import HealthCheckRequest

from capq.net import grpc_connection
from capq.net.brokers import BROKER_ID, HEALTH_CHECK, SERVICE, SERVING, BrokerAddress, resolve
from capq.net.grpc_connection import CallFailed, GrpcConnection
from capq.net.tls import TlsFiles

ASK_EVERY_S = 0.1
RIVALS_S = 1.0

_LEADER_CHECK = HealthCheckRequest(service=SERVICE).SerializeToString()


@dataclass
class Poll:
    """What the brokers at some addresses said."""

    asked: set[BrokerAddress]  # A name stands in for its addresses until it resolves.
    leaders: dict[bytes, BrokerAddress] = field(default_factory=dict)  # by broker id
    standbys: set[BrokerAddress] = field(default_factory=set)
    failures: dict[BrokerAddress, str] = field(default_factory=dict)

    @property
    def leader(self) -> BrokerAddress | None:
        return next(iter(self.leaders.values()), None)

    def why_no_leader(self) -> str:
        causes = {
            f"{each.name} stands by"
            if each in self.standbys
            else self.failures.get(each, f"{each.name} does not answer")
            for each in self.asked
        }
        return "; ".join(sorted(causes))


async def poll_brokers(
    addresses: Sequence[str],
    tls: TlsFiles,
    timeout_s: float,
    *,
    linger_s: float = 0.0,
    awaits_election: bool = False,
) -> Poll:
    """Asks each broker whether it leads, until all have answered or `linger_s` after the first leader has.

    With `awaits_election`, the brokers are asked again for as long as any of them stands by.
    """
    poll = Poll({BrokerAddress(address, "") for address in addresses})
    loop, tasks = asyncio.get_running_loop(), asyncio.TaskGroup()

    def note_failure(broker: BrokerAddress, cause: str) -> None:
        poll.standbys.discard(broker)
        poll.failures[broker] = cause
        if poll.failures.keys() >= poll.asked:
            search.cancel()

    async def look_up(name: BrokerAddress) -> None:
        try:
            found = await _resolve_in_thread(name.name)
        except OSError as error:
            return note_failure(name, f"cannot connect to {name.name} ({error.strerror})")
        poll.asked = poll.asked - {name} | set(found)
        for broker in found:
            tasks.create_task(keep_asking(broker))
        return None

    async def keep_asking(broker: BrokerAddress) -> None:
        while not await leads(broker) and awaits_election:
            await asyncio.sleep(ASK_EVERY_S)

    async def leads(broker: BrokerAddress) -> bool:
        """Asks over one connection: once, or in an election until the broker leads or that fails."""
        try:
            connection = await grpc_connection.connect(broker, tls)
        except OSError as error:
            note_failure(broker, _unreachable(broker, tls, error))
            return False
        try:
            with closing(connection):
                while not (is_leader := await ask(broker, connection)) and awaits_election:
                    await asyncio.sleep(ASK_EVERY_S)
        except CallFailed as error:
            note_failure(broker, _failure(broker, tls, error, connection.fields))
            return False
        return is_leader

    async def ask(broker: BrokerAddress, connection: GrpcConnection) -> bool:
        is_leader = await connection.ask(HEALTH_CHECK, _LEADER_CHECK) == SERVING
        poll.failures.pop(broker, None)
        if is_leader:
            poll.leaders.setdefault(connection.fields.get(BROKER_ID.encode(), b""), broker)
            poll.standbys.discard(broker)
            loop.call_later(linger_s, search.cancel)
        else:
            poll.standbys.add(broker)
        return is_leader

    async def ask_all() -> None:
        async with tasks:
            for name in poll.asked:
                tasks.create_task(look_up(name))

    # The search is a task of its own, so that its cancellation never reaches a caller's anyio cancel scope.
    search = asyncio.create_task(ask_all())
    loop.call_later(timeout_s, search.cancel)
    try:
        await asyncio.wait([search])
    finally:
        search.cancel()
    if not search.cancelled():
        search.result()
    return poll


async def rivalry(addresses: Sequence[str], tls: TlsFiles) -> str:
    """Returns a warning if several brokers lead. It polls twice, since a failover can briefly show two."""
    for _ in range(2):
        leaders = (await poll_brokers(addresses, tls, RIVALS_S, linger_s=RIVALS_S)).leaders.values()
        if len(leaders) < 2:
            return ""
    names = " and ".join(sorted(each.target.removeprefix("ipv4:").removeprefix("ipv6:") for each in leaders))
    return f"The cap does not hold: {len(leaders)} brokers lead at once, {names}. Give all the same --elect."


def _resolve_in_thread(name: str) -> asyncio.Future[list[BrokerAddress]]:
    """Resolves a name in a daemon thread. With the loop's executor, a hung lookup would delay the exit."""
    found: Future[list[BrokerAddress]] = Future()

    def run() -> None:
        try:
            found.set_result(resolve(name))
        except Exception as error:
            found.set_exception(error)

    found.set_running_or_notify_cancel()
    Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(found)


def _unreachable(broker: BrokerAddress, tls: TlsFiles, error: OSError) -> str:
    if error.filename:
        return f"cannot read {error.filename}: {error.strerror}"
    if not any(tls) or isinstance(error, ConnectionRefusedError):
        return f"cannot connect to {broker.name}"
    if isinstance(error, ConnectionError) or getattr(error, "reason", "") == "WRONG_VERSION_NUMBER":
        return f"cannot connect to {broker.name} with TLS (that port seems to have none)"
    return f"cannot connect to {broker.name} with TLS ({error})"


def _failure(broker: BrokerAddress, tls: TlsFiles, error: CallFailed, fields: dict[bytes, bytes]) -> str:
    if b"x-request-id" in fields:
        return f"{broker.name}: that is a frontend's port"
    if error.status == grpc_connection.UNAVAILABLE:  # A proxy says so.
        return f"cannot connect to {broker.name}"
    if fields:
        return f"{broker.name} is no capq broker, and said: {str(error)[:300]}"
    if any(tls):
        return f"{broker.name} hung up (if it wants a trusted client certificate, set CAPQ_BROKER_CERT)"
    return f"{broker.name} hung up (check that it is the gRPC port, and if it has TLS, set CAPQ_BROKER_CA)"
