"""Users who ask again as soon as they are answered, and replicas that take a while."""

import asyncio
import itertools
import time

from testbed.client import statuses
from testbed.waiting import eventually


def taking(seconds):
    """Makes a script with which a replica answers after that many seconds."""

    async def script(call):
        await asyncio.sleep(seconds)
        call.answer()

    return script


class Load:
    """Keeps `users` requests open at each frontend of a stack, inside `async with`."""

    def __init__(self, stack, users, takes_s=0.05):
        self._fleet, self._script = stack.fleet, taking(takes_s)
        self._fleet.follow(self._script)
        self.failures = []
        self._users = users
        self._served_at = {client: [] for client in stack.clients()}
        self._is_over = False

    async def __aenter__(self):
        self._tasks = [
            asyncio.create_task(self._keep_asking(client))
            for client in self._served_at
            for _ in range(self._users)
        ]
        return self

    async def __aexit__(self, error, *_):
        self._is_over = True
        for task in self._tasks if error else ():
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=bool(error))

    async def until_each_served(self, count):
        """Waits for that many more answers from every frontend."""
        __tracebackhide__ = True
        wanted = [(times, len(times) + count) for times in self._served_at.values()]
        await eventually(
            lambda: [len(times) >= total for times, total in wanted], equals=[True] * len(wanted)
        )

    async def until_turned_over(self):
        """Waits until each user's turn in the queue has come round."""
        await self.until_each_served(self._users + 1)

    async def peaks_from_now(self, at_least):
        """The most requests open on each replica, once those that started during a fault have ended.

        The replicas hold their answers until each has `at_least`, so that speed plays no part in that.
        """
        fleet, earlier = self._fleet, self._fleet.open
        await eventually(lambda: not any(call.is_open for call in earlier))
        await self.until_turned_over()
        for replica in fleet:
            replica.peak = 0
        held = []
        fleet.follow(held.append)
        await eventually(lambda: min(fleet.peaks) >= at_least)
        fleet.follow(self._script)
        for call in held:
            call.answer()
        await self.until_turned_over()
        return fleet.peaks

    def longest_pause_s(self, since):
        """Returns the longest time between two answers of one frontend."""
        return max(
            later - earlier
            for times in self._served_at.values()
            for earlier, later in itertools.pairwise(times)
            if later > since
        )

    async def _keep_asking(self, client):
        connection = await client.connect()
        while not self._is_over:
            answer = await (await client.send(over=connection)).until_over()
            if answer.finished and answer.status == 200:
                self._served_at[client].append(time.monotonic())
            else:
                self.failures.append(answer)
                connection = await client.connect()


async def until_in_touch(stack):
    for client in stack.clients():
        await client.until_body_has("/metrics", "workers_in_touch 1.0")


async def until_shares_known(stack):
    """Waits until each frontend has its shares.

    The broker sends shares within a tick of a change, and a grant that it sends later arrives after them.
    """
    await until_in_touch(stack)
    await asyncio.sleep(0.3)
    assert await statuses([await client.send() for client in stack.clients()]) == [200] * len(stack.frontends)
