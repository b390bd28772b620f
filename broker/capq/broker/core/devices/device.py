"""A device, and the models that take turns on it."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection
from typing import Final

from capq.broker.core.fleet.members import Pool, Replica
from capq.broker.core.fleet.work import Work
from capq.broker.core.ledger import LeaseRecord
from capq.broker.core.placement.estimates import prefill_work

LEARNING: Final = 0.3
PAUSES_KEPT: Final = 5  # Requests that come at random seldom leave so many short pauses in a row.
SHORT_PAUSE: Final = 0.5  # As a part of the time that a model takes to come back, with its cache.
POPULARITY_S: Final = 900.0  # Over so long, bursts even out.


class LearnedTime:
    """A time that starts as a guess, and follows what is measured."""

    def __init__(self, guess_s: float) -> None:
        self.seconds = guess_s
        self.is_measured = False

    def add(self, seconds: float) -> None:
        self.seconds += LEARNING * (seconds - self.seconds) if self.is_measured else seconds - self.seconds
        self.is_measured = True


class Resident:
    """A model on one device: a replica, or one room of it. It knows what it would lose by a swap."""

    def __init__(self, device: Device, replica: Replica, wake_s: float, sleep_s: float) -> None:
        self.device = device
        self.replica = replica
        self.wake = LearnedTime(wake_s)
        self.sleep = LearnedTime(sleep_s)
        self.awake_since = -math.inf
        self.rests_until = -math.inf  # Its last swap has failed.
        self.cache = LearnedTime(0.0)  # The prefill that its cache saves a request that finds something.
        # These are of its last request.
        self.granted_at = -math.inf
        self.pool: Pool | None = None
        self.model = ""
        self.weight = 1.0
        self.priority = 0  # The highest that it has lately served.
        self.priority_at = -math.inf
        self.others_at = -math.inf  # Its last request that was not of the class `batch`.
        self._rate = self._popularity = 0.0
        self._idle_since = -math.inf
        self._pauses_s: deque[float] = deque(maxlen=PAUSES_KEPT)

    @property
    def swap_s(self) -> float:
        return self.wake.seconds + self.sleep.seconds

    @property
    def memory_s(self) -> float:
        """For how long a request shows that more may follow: the time that it takes to leave and return."""
        return 2 * self.swap_s + self.replica.run_s

    def works(self) -> Collection[Work]:
        return self.replica.leases.values()

    def rate(self, now: float) -> float:
        """Estimates its requests a second, now."""
        return self._rate * math.exp((self.granted_at - now) / self.memory_s)

    def popularity(self, now: float) -> float:
        """Estimates its requests a second in the long run."""
        return self._popularity * math.exp((self.granted_at - now) / POPULARITY_S)

    def is_busy(self, now: float) -> bool:
        """Says whether it has requests, or is in one of its usual pauses, if those are too short to use."""
        if self.works():
            return True
        longest_s, return_s = max(self._pauses_s, default=0.0), self.swap_s + self.cache.seconds
        is_regular = len(self._pauses_s) > 1 and longest_s < SHORT_PAUSE * return_s
        return is_regular and now - self._idle_since < 1.5 * longest_s + return_s / 20

    def ended(self, now: float) -> None:
        if not self.works():
            self._idle_since = now

    def drain_s(self, now: float) -> float:
        """Estimates when the last of its requests will end. One that has run for long will probably go on."""
        if not (works := [each for each in self.works() if not each.acquire.is_preemptible]):
            return 0.0
        oldest_s = now - works[0].granted_at
        return max(self.replica.run_s * (1 + math.log(len(works)) / 2), oldest_s / 2)

    def granted(self, lease: LeaseRecord, now: float) -> None:
        if len(self.works()) == 1 and (idle_s := lease.arrived_at - self._idle_since) >= 0:
            if idle_s > self.memory_s:  # A new burst begins.
                self._pauses_s.clear()
            else:
                self._pauses_s.append(idle_s)
        # Time does not count against its rate while its requests wait, since their clients then send no more.
        rate = self.rate(max(lease.arrived_at, self.granted_at))
        self._rate = rate + 1 / (self.memory_s + now - lease.arrived_at)
        self._popularity = self.popularity(now) + 1 / POPULARITY_S
        self.granted_at, self.pool, self.model = now, lease.pool, lease.acquire.model
        if lease.acquire.priority >= self.priority or now - self.priority_at > self.memory_s:
            self.priority, self.priority_at = lease.acquire.priority, now
        if not lease.is_batch:
            self.others_at = now
        self.weight = lease.charge.account.settings.weight if lease.charge else 1.0
        if (plan := lease.plan) and plan.cached:
            self.cache.add(prefill_work(0, plan.cached) * plan.state.estimates.work_s)


class Device:
    """What the rule needs to know of a device, and the one thing that it decides: who is `next`."""

    def __init__(self) -> None:
        self.next: Resident | None = None  # Whoever is in its way gets no more requests.
        self.is_swapping = False  # It is too late to choose another.
        self.began_at = -math.inf

    def serves(self, resident: Resident) -> bool:
        """Says whether a resident may get requests now."""
        raise NotImplementedError

    def has(self, resident: Resident) -> bool:
        """Says whether a resident is in place, even if it is making way."""
        raise NotImplementedError

    def holder(self) -> Resident | None:
        """Names the one that would have to make way for another."""
        raise NotImplementedError

    def others_in_place(self) -> int:
        """Counts those that another might push out, though none is known to have to go."""
        return 0

    def step(self, now: float) -> bool:
        """Goes on with its swap, and says whether it will have more to do without any news."""
        raise NotImplementedError
