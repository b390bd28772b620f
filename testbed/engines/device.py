"""A device that mock engines share, and what it takes them to sleep and wake."""

import asyncio

from testbed.engines.base import Refusal


class MockDevice:
    """Records in `faults` each wake beside one that is awake, request to a sleeper, and aborted request."""

    def __init__(self, *engines):
        self.engines = engines
        self.faults = []
        for engine in engines:
            engine.device = self

    @property
    def awake(self):
        return [engine for engine in self.engines if engine.holds_memory]


class Sleeper:
    """The part of a mock that sleeps. It takes orders in turn, and ends them though their client leaves.

    `orders` lists them. They take `sleep_s` and `wake_s`. A wake also waits while the event `may_wake` is
    clear, and the next `failing_wakes` get 500.
    """

    def __init__(self, *, sleep_s=0.0, wake_s=0.0, **settings):
        super().__init__(**settings)
        self.sleep_s, self.wake_s, self.failing_wakes = sleep_s, wake_s, 0
        self.device = MockDevice()
        self.holds_memory = False
        self.orders = []
        self.may_wake = asyncio.Event()
        self.may_wake.set()
        self._turn = asyncio.Lock()

    async def stop(self):
        await super().stop()
        self.holds_memory = False

    def _boot(self):
        self.holds_memory = True

    async def _before_generating(self, job):
        self._note_use(job)

    def _note_use(self, job):
        if not self.holds_memory:
            self.device.faults.append(f"{self} got {job.path} in its sleep")

    async def _in_turn(self, answer):
        async with self._turn:
            return answer()

    async def _fall_asleep(self, finish):
        async def fall_asleep():
            async with self._turn:
                await asyncio.sleep(self.sleep_s * self.holds_memory)
                if self._sequences:
                    self.device.faults.append(f"{self} went to sleep with requests")
                finish()

        self.orders.append("sleep")
        await asyncio.shield(fall_asleep())

    async def _wake(self, finish):
        async def wake():
            async with self._turn:
                if others := [each for each in self.device.awake if each is not self]:
                    self.device.faults.append(f"{self} woke beside {others}")
                wake_s, self.holds_memory = self.wake_s * (not self.holds_memory), True
                await asyncio.sleep(wake_s)
                await self.may_wake.wait()
                finish()

        self.orders.append("wake")
        if self.failing_wakes:
            self.failing_wakes -= 1
            raise Refusal(500, "CUDA error: out of memory", "InternalServerError")
        await asyncio.shield(wake())
