"""Puts into words that a request waits, or waited, for its model's turn on a device."""

from __future__ import annotations

import math
from collections.abc import Collection
from operator import attrgetter

from capq.broker.core.devices.sleepers import Member
from capq.broker.core.devices.turns import DeviceTurns
from capq.broker.core.fleet import rooms
from capq.broker.core.fleet.members import Replica, Replicas
from capq.broker.core.ledger import LeaseRecord
from capq.broker.core.placement.plan import HoldReason
from capq.broker.core.views.devices import model_of, phase_of, turn_in_s

_granted_at = attrgetter("wait_ended_at")


def awaited_turn(lease: LeaseRecord, replicas: Replicas, turns: DeviceTurns, now: float) -> str:
    """Describes the turn that a waiter will get first. It is empty if it is its turn on some replica."""
    model = lease.listed_model()
    if any(not each.is_resting and rooms.is_open(each, model) for each in replicas):
        return ""
    replica = min(replicas, key=attrgetter("turn_at"))
    if replica.is_resting and (member := turns.members.get(replica)):
        where = f"device {replica.device}{_on_device(member)}"
    else:
        where = replica.url + _behind(rooms.next_to_evict(replica) or replica.next_room, model)
    left_s = turn_in_s(replica, now)
    when = "" if left_s is None else f"; that should come in about {max(1, round(left_s)):,} s"
    return f"it waits for its model's turn on {where}{when}"


def past_turn(lease: LeaseRecord, others: Collection[LeaseRecord], turns: DeviceTurns) -> str:
    """Describes the turn that a request waited for, if it did. `others` are the leases that are known."""
    if not (replica := lease.replica):
        return _missed_turn(lease)
    if not replica.takes_turns:
        return ""
    earlier = [each for each in others if each.replica and each.wait_ended_at <= lease.wait_ended_at]
    if (member := turns.members.get(replica)) and (words := _past_wake(lease, member, earlier)):
        return words
    if not (lease.plan and lease.plan.hold and lease.plan.hold.reason is HoldReason.MODEL):
        return ""
    model = lease.listed_model()
    rivals = [each for each in earlier if each.replica is replica and each.listed_model() != model]
    behind = _behind(max(rivals, key=_granted_at).listed_model(), model) if rivals else ""
    return f"it waited for its model's turn on {replica.url}{behind}"


def _on_device(member: Member) -> str:
    device = member.device
    holder, following = device.holder(), device.next
    if phase_of(member) == "waking":
        return ", where it is waking now"
    ahead = [each.replica for each in (holder, following) if each and each is not member]
    names = " and ".join(dict.fromkeys(map(_name, ahead)))
    making_way = ", which is making way" if holder and following is member else ""
    return f", behind {names}{making_way}" if ahead else ""


def _past_wake(lease: LeaseRecord, member: Member, earlier: list[LeaseRecord]) -> str:
    replica, began_at = member.replica, member.awake_since
    on_device = [each for each in earlier if each.replica and each.replica.device == replica.device]
    last = max((each for each in on_device if each.replica is not replica), key=_granted_at, default=None)
    if began_at > lease.wait_ended_at:  # It has had another turn since, so take the first grant of that one.
        own = (each.wait_ended_at for each in on_device if each.replica is replica)
        since = last.wait_ended_at if last else -math.inf
        began_at = min((at for at in own if at >= since), default=lease.wait_ended_at)
    if began_at <= lease.arrived_at:
        return ""
    behind = f", behind {_name(last.replica)}" if last and last.replica else ""
    waited_s = began_at - lease.arrived_at
    return f"it waited {waited_s:.1f} s for its model's turn on device {replica.device}{behind}"


def _missed_turn(lease: LeaseRecord) -> str:
    """Speaks of a request that left the queue without a slot, if each of its replicas shares a device."""
    if not (lease.pool and lease.pool.has_devices) or lease.lacked_replica:
        return ""
    replicas = lease.pool.serving(lease.acquire.model)
    if not replicas or not all(each.device for each in replicas):
        return ""
    first, *more = dict.fromkeys(each.device for each in replicas)
    where = f"device {first}" + f" and {len(more):,} more" * bool(more)
    return f"its model takes turns with others on {where}, and it got no slot in time"


def _behind(other: str, model: str) -> str:
    return f", behind model {other!r}" if other and other != model else ""


def _name(replica: Replica) -> str:
    return f"model {model!r}" if (model := model_of(replica)) else replica.url
