"""Copies of the devices that replicas share: who has each, and who is next."""

from __future__ import annotations

import math
from typing import Literal

from msgspec import Struct

from capq.broker.core.devices.device import LearnedTime
from capq.broker.core.devices.sleepers import ActionKind, Member, SharedDevice, SleepState
from capq.broker.core.fleet.members import Replica
from capq.broker.core.queue.queue import Queue

Phase = Literal["awake", "making way", "going to sleep", "asleep", "waking", "unknown"]


class TurnView(Struct, frozen=True, gc=False):
    """Where a replica stands on its device. Its fields are named as in broker.proto."""

    device: str
    phase: Phase
    obstacle: str
    next_in_s: float | None
    wakes: int
    woke_ago_s: float | None
    wake_s: float | None
    sleep_s: float | None


class DeviceView(Struct, frozen=True, gc=False):
    """Who has one device, and who is next. Its fields are named as in broker.proto."""

    name: str
    holder: str
    holder_model: str
    next: str
    next_model: str
    next_in_s: float | None
    replicas: int
    asleep: int
    wakes: int


def of_member(member: Member, now: float) -> TurnView:
    return TurnView(
        device=member.replica.device,
        phase=phase_of(member),
        obstacle=member.obstacle,
        next_in_s=turn_in_s(member.replica, now),
        wakes=member.wakes,
        woke_ago_s=now - member.awake_since if member.awake_since > -math.inf else None,
        wake_s=_measured(member.wake),
        sleep_s=_measured(member.sleep),
    )


def of_device(device: SharedDevice, now: float) -> DeviceView:
    holder = device.holder()
    expected = [each for each in device.members if each.replica.turn_at < math.inf and each is not holder]
    following = device.next or min(expected, key=lambda each: each.replica.turn_at, default=None)
    return DeviceView(
        name=device.name,
        holder=holder.replica.url if holder else "",
        holder_model=model_of(holder.replica) if holder else "",
        next=following.replica.url if following else "",
        next_model=model_of(following.replica) if following else "",
        next_in_s=turn_in_s(following.replica, now) if following else None,
        replicas=len(device.members),
        asleep=sum(phase_of(each) == "asleep" for each in device.members),
        wakes=sum(each.wakes for each in device.members),
    )


def phase_of(member: Member) -> Phase:
    replica, kind = member.replica, member.action.kind if member.action else None
    if not replica.is_resting:
        return "awake"
    if kind is ActionKind.WAKE:
        return "waking"
    if member.state is SleepState.ASLEEP:
        return "asleep"
    if kind is ActionKind.SLEEP:
        return "going to sleep"
    if member.state is SleepState.AWAKE:
        return "waking" if member is member.device.next else "making way"
    # A standby does not ask the engines, but it reads their metrics.
    return "asleep" if replica.load and replica.load.is_asleep else "unknown"


def awaiting_turn(queue: Queue) -> int:
    """Counts the waiters whose replicas all sleep, or are making way."""
    lanes = (lane for group in queue.groups.values() if group.awaits_turn() for lane in group.lanes.values())
    return sum(len(lane.waiters) + len(lane.parked) for lane in lanes)


def model_of(replica: Replica) -> str:
    return next(iter(replica.facts.models), "")


def turn_in_s(replica: Replica, now: float) -> float | None:
    return max(0.0, replica.turn_at - now) if replica.turn_at < math.inf else None


def _measured(time: LearnedTime) -> float | None:
    return time.seconds if time.is_measured else None
