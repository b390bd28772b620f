"""Finds the broker that leads, by asking all at once: a silent one must not hold up the others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import anyio
import anyio.to_thread
import grpc

from capq.net.channels import (
    BROKER_ID,
    HEALTH_CHECK,
    SERVING,
    WHETHER_IT_LEADS,
    BrokerAddress,
    connect_failure,
    resolve,
)
from capq.net.closing import closing
from capq.net.tls import TlsFiles

ASK_EVERY_S = 0.1
RIVALS_S = 1.0


@dataclass
class Poll:
    """What the brokers at some addresses said."""

    asked: set[BrokerAddress] = field(
        default_factory=set
    )  # A name stands in for its addresses until it resolves.
    leaders: dict[str, BrokerAddress] = field(
        default_factory=dict
    )  # By broker id. There should be one at most.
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
    """Asks each broker whether it leads, until `linger_s` after one does, or until all have answered or failed.

    With `awaits_election`, they are asked again and again for as long as any of them stands by.
    """
    poll = Poll({BrokerAddress(address, "") for address in addresses})

    def note_failure(broker: BrokerAddress, cause: str) -> None:
        poll.standbys.discard(broker)
        poll.failures[broker] = cause
        if poll.failures.keys() >= poll.asked:
            scope.cancel()

    async def look_up(name: BrokerAddress) -> None:
        try:
            found = await anyio.to_thread.run_sync(resolve, name.name, abandon_on_cancel=True)
        except OSError as error:
            return note_failure(name, f"cannot connect to {name.name} ({error.strerror})")
        poll.asked = poll.asked - {name} | set(found)
        for broker in found:
            tasks.start_soon(keep_asking, broker)
        return None

    async def keep_asking(broker: BrokerAddress) -> None:
        try:
            channel = broker.channel(grpc.aio, tls)
        except OSError as error:
            return note_failure(broker, f"cannot read {error.filename}: {error.strerror}")
        async with closing(channel):
            while not await leads(broker, channel) and awaits_election:
                await anyio.sleep(ASK_EVERY_S)
        return None

    async def leads(broker: BrokerAddress, channel: grpc.aio.Channel) -> bool:
        ask: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(HEALTH_CHECK)
        check = ask(WHETHER_IT_LEADS)
        try:
            is_leader = await check == SERVING
        except grpc.aio.AioRpcError as error:
            note_failure(broker, _failure(broker, error, has_tls=any(tls)))
            return False
        poll.failures.pop(broker, None)
        if is_leader:
            poll.leaders.setdefault(str((await check.trailing_metadata()).get(BROKER_ID)), broker)
            scope.deadline = min(scope.deadline, anyio.current_time() + linger_s)
        else:
            poll.standbys.add(broker)
        return is_leader

    with anyio.move_on_after(timeout_s) as scope:
        async with anyio.create_task_group() as tasks:
            for name in poll.asked:
                tasks.start_soon(look_up, name)
    return poll


async def rivalry(addresses: Sequence[str], tls: TlsFiles) -> str:
    """Gives a warning if several brokers lead. They are asked twice, since a handover may look like that."""
    for _ in range(2):
        leaders = (await poll_brokers(addresses, tls, RIVALS_S, linger_s=RIVALS_S)).leaders.values()
        if len(leaders) < 2:
            return ""
    names = " and ".join(sorted(each.target.removeprefix("ipv4:").removeprefix("ipv6:") for each in leaders))
    return f"The cap does not hold: {len(leaders)} brokers lead at once, {names}. Give all the same --elect."


def _failure(broker: BrokerAddress, error: grpc.aio.AioRpcError, *, has_tls: bool) -> str:
    if error.code() is not grpc.StatusCode.UNAVAILABLE:
        is_frontend = "x-request-id" in (error.trailing_metadata() or ())
        return (
            f"{broker.name} is a frontend's port"
            if is_frontend
            else f"{broker.name} is no capq broker, and said: {error.details()}"
        )
    return f"cannot connect to {broker.name}" + f" with TLS ({connect_failure(error.details())})" * has_tls
