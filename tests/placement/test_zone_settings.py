"""Zones, from a frontend's flag and the broker's file to the replica that answers."""

import asyncio

import pytest

from testbed.lab import Stack
from testbed.prompts import chat

pytestmark = pytest.mark.anyio


async def test_each_frontend_uses_its_own_zone_until_that_is_full(lab):
    fleet, port, zones = await lab.replicas(2), lab.port(), ("east", "west")
    replicas = [{"url": replica, "zone": zone} for replica, zone in zip(fleet, zones, strict=True)]
    lab.configure(pools={"chat": {"capacity": 1, "replicas": replicas}})
    broker, *frontends = await asyncio.gather(
        lab.broker("--config", lab.config_file, port=port),
        *(lab.frontend(port.address, "--zone", zone, "--on-broker-loss", "wait") for zone in zones),
    )
    stack = Stack(lab, broker, frontends, fleet)
    await lab.until_ready(stack)

    for client, replica in zip(stack.clients(), fleet, strict=True):
        for _ in range(3):
            answer = await client.post(chat())
            assert answer.replica == replica.url
            await broker.until(in_flight=0)

    fleet.hold()
    streams = [await stack.open_stream(stack.clients()[0]) for _ in zones]
    assert [answer.replica for answer, _ in streams] == fleet.urls
    for answer, call in streams:
        call.end()
        await answer.until_over()
