"""Helpers for tests of elected broker processes."""

import asyncio

from testbed.waiting import eventually


async def until_one_leads(brokers):
    """Waits for a broker to lead, and returns it. It may still be in its recovery window."""
    __tracebackhide__ = True

    async def leaders():
        statuses = await asyncio.gather(*(broker.status() for broker in brokers))
        return [broker for broker, status in zip(brokers, statuses, strict=True) if not status.standby]

    return (await eventually(leaders))[0]


async def capacities(broker):
    return {url: status.capacity for url, status in (await broker.replicas()).items()}
