"""A device that replicas share. One of them is awake, and the others sleep.

    the holder gets no more requests -> its last one ends -> each sleeper is checked -> the holder sleeps
    -> the next one wakes

A replica is woken only when every other has, in this very swap, confirmed that it sleeps or been found gone.
An engine's word that it sleeps is not enough the first time: it says so as soon as it is paused, and a broker
that has died may have left a wake under way. Engines take actions in order, so the answer to a sleep settles
both. After any failure or surprise, capq takes itself to know nothing of that replica, and looks again.
"""

from __future__ import annotations

import math
from enum import Enum, auto
from typing import Final

from capq.broker.core.devices.device import Device, Resident
from capq.broker.core.fleet.members import Replica
from capq.broker.core.fleet.states import States

# These are low, so that the first swap comes soon and measures them.
USUAL_WAKE_S: Final = 1.0
USUAL_SLEEP_S: Final = 0.5
LEAST_TIMEOUT_S: Final = 30.0
TIMEOUT_IN_SWAPS: Final = 5
RETRY_S: Final = 1.0
FAILURES_TO_EJECT: Final = 2
UNSURE_WORK_S: Final = 10.0  # Requests that are open for so long on one that may sleep probably hang.
STALE_READ_S: Final = 3.0  # A read of an engine's load may have begun so long before it ends.


class ActionKind(Enum):
    LOOK = auto()  # Ask whether it sleeps.
    CHECK = auto()  # Make sure that it still sleeps. If it gives no answer, it does.
    SLEEP = auto()
    WAKE = auto()


class SleepState(Enum):
    """What an action has found or brought about."""

    UNKNOWN = auto()  # The action has failed.
    UNSURE = auto()  # Its engine does not tell.
    ASLEEP = auto()
    AWAKE = auto()
    GONE = auto()  # Nothing listens at its address.
    SLEEPLESS = auto()  # It cannot be put to sleep, or not without harm.


class Action:
    """What the shell is to do to a replica. It answers each once, with `Broker.acted`."""

    def __init__(self, kind: ActionKind, member: Member) -> None:
        self.kind = kind
        self.member = member
        self.url = member.replica.url
        self.access = member.replica.access
        self.engine = member.replica.facts.engine
        self.timeout_s = max(LEAST_TIMEOUT_S, TIMEOUT_IN_SWAPS * member.swap_s)
        self.is_outdated = False  # The replica has restarted meanwhile, or the broker has stood by.


class Member(Resident):
    """A replica that names a device."""

    def __init__(self, device: Device, replica: Replica) -> None:
        super().__init__(device, replica, USUAL_WAKE_S, USUAL_SLEEP_S)
        self.state = SleepState.UNKNOWN  # It is never GONE or SLEEPLESS.
        self.action: Action | None = None
        self.obstacle = ""  # Why it cannot sleep, if it cannot.
        self.has_slept = False  # This broker has put it to sleep, and seen nothing else since.
        self.is_out_of_the_way = False  # That was confirmed in the present swap.
        self.acted_at = -math.inf
        self.pauses_until = -math.inf  # Its last action came to nothing.
        self.failures = 0  # Swaps to it, in a row.
        self.wakes = 0
        self.is_dropped = False

    def may_be_working(self, now: float) -> bool:
        """Says whether to wait for its requests. Those that hang on a sleeper end only after a swap."""
        if self.state is SleepState.UNSURE and now - self.acted_at > UNSURE_WORK_S:
            return False  # If they do run, its sleep waits for them.
        return bool(self.replica.leases) and self.state is not SleepState.ASLEEP

    def forget(self) -> None:
        self.state, self.obstacle = SleepState.UNKNOWN, ""
        self.has_slept = self.is_out_of_the_way = False
        if self.action:
            self.action.is_outdated = True

    def told_load(self, now: float, *, is_asleep: bool) -> None:
        """Notices that somebody else has woken it, or put it to sleep."""
        is_fresh = not self.action and now - self.acted_at > STALE_READ_S
        if is_fresh and self.state is (SleepState.AWAKE if is_asleep else SleepState.ASLEEP):
            self.forget()


class SharedDevice(Device):
    """Knows which of a device's members sleep, and starts the actions that swap them."""

    def __init__(self, name: str, states: States, actions: list[Action]) -> None:
        super().__init__()
        self.name = name
        self.members: list[Member] = []
        self._states = states
        self._actions = actions
        self._holder: Member | None = None
        self._last_holder: Member | None = None  # It comes back if the swap fails.

    def serves(self, resident: Resident) -> bool:
        return not resident.replica.is_resting

    def has(self, resident: Resident) -> bool:
        return resident is self._holder or self.serves(resident)

    def holder(self) -> Resident | None:
        return self._holder

    def drop(self, member: Member) -> None:
        if not member.is_dropped:
            self.members.remove(member)
        member.is_dropped = True
        member.forget()
        if member is self.next:
            self.next, self.is_swapping = None, False

    def forget(self) -> None:
        self.next, self.is_swapping = None, False
        for member in self.members:
            member.forget()

    def step(self, now: float) -> bool:
        self._review_members(now)
        sleepless = [each for each in self.members if each.obstacle]
        if isinstance(following := self.next, Member):
            if blocker := next((each for each in sleepless if each is not following), None):
                following.failures += FAILURES_TO_EJECT  # A second try would end the same way.
                self._give_up(f"{blocker.replica.url} cannot leave its device: {blocker.obstacle}", now)
            elif not (self.is_swapping or self._is_busy_beside(following, now)):
                self._begin(following, now)
        if self.is_swapping and isinstance(following := self.next, Member):
            self._swap(following, now)
        is_unsettled = not self.is_swapping and self._tidy(now, may_sleep=not sleepless)
        self.tell_replicas()
        return is_unsettled or self.next is not None

    def tell_replicas(self) -> None:
        """Lets only the holder get requests. Beside one that cannot sleep, all that are awake get them."""
        takes_turns = not any(each.obstacle for each in self.members)
        for member in self.members:
            replica = member.replica
            replica.may_be_asleep = member.state is not SleepState.AWAKE or member.action is not None
            has_turn = member is self._holder and not self.next
            is_resting = replica.may_be_asleep or (takes_turns and not has_turn)
            if is_resting != replica.is_resting:
                self._states.set_resting(replica, is_resting=is_resting)

    def acted(self, action: Action, found: SleepState, cause: str, took_s: float, now: float) -> None:
        member, kind = action.member, action.kind
        was, member.action, member.acted_at = member.state, None, now
        if action.is_outdated:
            return
        if found is SleepState.SLEEPLESS:
            member.obstacle, member.state = cause, was if was is SleepState.ASLEEP else SleepState.AWAKE
            if kind is not ActionKind.WAKE:
                return
        elif found is SleepState.ASLEEP and kind in (ActionKind.CHECK, ActionKind.SLEEP):
            member.state, member.has_slept, member.is_out_of_the_way = found, True, True
            self._states.pending().emptied[member.replica] = None
            if was is SleepState.AWAKE:
                member.sleep.add(took_s)
            return
        elif found is SleepState.AWAKE and kind is ActionKind.WAKE:
            member.state, member.wakes = found, member.wakes + 1
            if was is SleepState.ASLEEP:
                member.wake.add(took_s)
            if member is not self.next:  # Its swap was given up. What the next has confirmed is from before.
                for each in self.members:
                    each.is_out_of_the_way = False
            return
        elif kind is ActionKind.LOOK and found not in (SleepState.UNKNOWN, SleepState.GONE):
            member.state = found
            return
        member.forget()
        member.pauses_until = now + RETRY_S
        member.is_out_of_the_way = found is SleepState.GONE
        if member is self.next and self.is_swapping:
            self._give_up(f"it did not wake: {cause}", now)
        elif self.is_swapping and not member.is_out_of_the_way:
            self._give_up(f"{action.url}, on its device, did not go to sleep: {cause}", now)
        if not member.replica.pools:  # Its host may have gone for good, and must not hold up the others.
            self.drop(member)

    def _review_members(self, now: float) -> None:
        for member in list(self.members):
            replica = member.replica
            if member.obstacle and not replica.health.passing:  # It may come back with other flags.
                member.forget()
                for each in self.members:
                    self._readmit(each, now)
            is_removed = not (replica.pools or replica.leases or member.action)
            if is_removed and (member.has_slept or member.obstacle):  # Else it may still fill the device.
                self.drop(member)
        if self._holder and self._holder.state is not SleepState.AWAKE:
            self._holder = None
        if not (self._holder or self.is_swapping):
            awake = [each for each in self.members if each.state is SleepState.AWAKE and not each.action]
            if awake:
                self._seat(max(awake, key=lambda each: len(each.replica.leases)), now)

    def _is_busy_beside(self, following: Member, now: float) -> bool:
        return any(each.may_be_working(now) for each in self.members if each is not following)

    def _seat(self, member: Member, now: float) -> None:
        self._holder = member
        if member is self.next:
            self.next, self.is_swapping, member.awake_since = None, False, now
        self._readmit(member, now)

    def _tidy(self, now: float, *, may_sleep: bool) -> bool:
        """Looks at the members of which nothing is known, and puts to sleep those beside the holder."""
        is_unsettled = False
        for member in self.members:
            if member.action or member is self._holder or member is self.next:
                continue
            if member.state is SleepState.UNKNOWN and member.replica.health.passing:
                kind = ActionKind.LOOK
            elif member.state in (SleepState.AWAKE, SleepState.UNSURE) and self._holder and may_sleep:
                kind = ActionKind.SLEEP
            else:
                continue
            is_unsettled = True
            if now >= member.pauses_until and not (kind is ActionKind.SLEEP and member.may_be_working(now)):
                self._start(kind, member)
        return is_unsettled

    def _begin(self, following: Member, now: float) -> None:
        self.next, self.is_swapping, self.began_at, self._last_holder = following, True, now, self._holder
        for member in self.members:
            member.is_out_of_the_way = False

    def _swap(self, following: Member, now: float) -> None:
        """Starts the next actions. The holder sleeps last, so that it can go on if another will not."""
        in_the_way = [each for each in self.members if each is not following and not each.is_out_of_the_way]
        if following.state is SleepState.UNKNOWN:
            in_the_way.append(following)
        for member in [each for each in in_the_way if each is not self._holder] or in_the_way:
            if member.action:
                continue
            if member.state is SleepState.UNKNOWN:
                self._start(ActionKind.LOOK, member)
            elif not member.may_be_working(now):
                self._start(ActionKind.CHECK if member.has_slept else ActionKind.SLEEP, member)
        if following.action:
            return
        if following.state is SleepState.AWAKE and not self._holder:  # To use it wakes nothing.
            self._seat(following, now)
        elif not in_the_way:
            following.has_slept = False
            self._start(ActionKind.WAKE, following)

    def _start(self, kind: ActionKind, member: Member) -> None:
        member.action = Action(kind, member)
        self._actions.append(member.action)

    def _give_up(self, cause: str, now: float) -> None:
        """Ends a swap that has failed. After two in a row, the replica is ejected."""
        following, last, was_swapping = self.next, self._last_holder, self.is_swapping
        assert isinstance(following, Member)
        self.next, self.is_swapping, self._last_holder = None, False, None
        following.failures += 1
        following.rests_until = now + RETRY_S
        if following.failures >= FAILURES_TO_EJECT:
            following.replica.health.eject(cause, now)
            self._states.review(following.replica, now)
        if was_swapping and last and last.has_slept and last.replica.limit:
            self._holder = None
            self._begin(last, now)

    def _readmit(self, member: Member, now: float) -> None:
        if member.failures >= FAILURES_TO_EJECT:
            member.replica.health.readmit()
            self._states.review(member.replica, now)
        member.failures = 0
