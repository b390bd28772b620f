"""Whether a replica should get requests.

Probes and real outcomes are separate verdicts. Probes take a replica down and bring it up.
Failed requests eject it, and only a trial request readmits it, since a server can pass its
probe and still fail all real work. A restart readmits it too. An engine that is asleep or has
stalled is down, whatever its probes say.
"""

from __future__ import annotations

import math
from enum import Enum, auto
from typing import Final

from capq.config.pools import Health
from capq.protocol.enums import ReplicaState

MAX_BACKOFF: Final = 16
_DEFAULTS: Final = Health()


class Probe(Enum):
    PASSED = auto()
    FAILED = auto()
    LOADING = auto()  # It failed with 503, as llama.cpp and SGLang do until their model is ready.
    TIMED_OUT = auto()


def ejection_s(settings: Health, earlier_ejections: int) -> float:
    return settings.eject_for * min(2.0 ** min(earlier_ejections, MAX_BACKOFF), MAX_BACKOFF)


class ReplicaHealth:
    """Keeps the verdicts of one replica's probes and requests."""

    def __init__(self) -> None:
        self.settings = _DEFAULTS
        self._probe_failure = self._ejected_for = ""
        self.passing: bool | None = None  # None until the first probe ends
        self.was_ever_up = False
        self.last_probe = Probe.PASSED
        self.halted_for = ""  # Why its engine does no work, if it does none.
        self.progress_at = -math.inf
        self.failures = 0
        self.ejections = 0
        self.trial: object | None = None  # the lease that is on trial
        self._contrary_probes = 0
        self._suspect = False
        self._trial_at = 0.0

    @property
    def state(self) -> ReplicaState:
        if self.passing is None:
            return ReplicaState.STARTING
        if not self.passing or self.halted_for:
            return ReplicaState.DOWN
        return ReplicaState.EJECTED if self.ejections else ReplicaState.UP

    @property
    def detail(self) -> str:
        if not self.passing:
            return self._probe_failure
        if self.halted_for or self.ejections:
            return self.halted_for or self._ejected_for
        return f"its last probe failed: {self._probe_failure}" if self._contrary_probes else ""

    @property
    def probe_interval_s(self) -> float:
        settings = self.settings
        if self._contrary_probes:
            return settings.interval_changing or settings.interval
        return settings.interval if self.passing else settings.interval_down or settings.interval

    def allowed(self, limit: int, in_flight: int, now: float) -> int:
        """Lowers a limit to what the replica's health allows. An ejected one gets a single trial request."""
        if not self.passing:
            return 0
        if self.ejections:
            return min(limit, in_flight + 1) if now >= self._trial_at and not self.trial else 0
        return limit

    def is_answering(self, now: float) -> bool:
        """Says whether requests have lately shown that it works, and nothing speaks against that."""
        is_doubted = self._contrary_probes or self.failures or self.state is not ReplicaState.UP
        return not is_doubted and now - self.progress_at < self.settings.interval

    def probed(self, probe: Probe, detail: str, now: float, *, is_last: bool) -> None:
        settings, self.last_probe = self.settings, probe
        passed, suspect, self._suspect = probe is Probe.PASSED, self._suspect, False
        if probe is Probe.TIMED_OUT:  # a busy engine may starve its own probe
            recently_s = settings.timeout + settings.fall * settings.interval
            passed = now - self.progress_at < recently_s or bool(is_last and self.passing)
        if self.passing is not False:  # While it is down, the cause that took it down stays.
            self._probe_failure = detail
        if passed == self.passing:
            self._contrary_probes = 0
            return
        self._contrary_probes += 1
        confirmed = suspect and probe in (Probe.FAILED, Probe.LOADING)
        needed = 1 if confirmed or not self.was_ever_up else settings.rise if passed else settings.fall
        if self._contrary_probes >= needed:
            self.passing, self._contrary_probes = passed, 0
            self.was_ever_up |= passed

    def unreachable(self) -> None:
        """Notes that a frontend could not connect. After that, one failed probe takes the replica out."""
        self._suspect = True

    def leaving(self, lease: object, now: float) -> None:
        """Notes that the engine has turned a request away because it is shutting down."""
        if not self.ejections or lease is self.trial:
            self.ejections = 0  # There is no backoff, since a restart may go unseen.
            self.eject("it is shutting down", now)

    def failed(self, lease: object, now: float, *, is_last: bool) -> None:
        if self.ejections and lease is not self.trial:
            return
        self.failures += 1
        if self.ejections or (self.failures >= self.settings.eject_after and not is_last):
            self.eject(f"{self.failures} requests in a row failed", now)

    def eject(self, cause: str, now: float) -> None:
        self._trial_at = now + ejection_s(self.settings, self.ejections)
        self.ejections = min(self.ejections + 1, MAX_BACKOFF)
        self._ejected_for = cause

    def readmit(self) -> None:
        self.failures = self.ejections = 0
        self.trial = None
