"""When a swap pays, and which swap does the least harm.

Harm is the square of a request's wait, so one long wait is worse than many short ones. An idle holder makes
way at once. A busy one does when the waiters' harm outweighs what its own requests would come to while it is
away, or when its turn is over. Every time here is a multiple of what the engines were measured to take.

The weights come from `python -m benchmarks.routing.devices`, on other seeds and sizes than it reports.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import Final

from capq.broker.core.devices.device import Resident
from capq.broker.core.devices.wants import Want
from capq.broker.core.fleet import rooms

# A model that is busy keeps its device for so many round trips. Swapping then takes a ninth of the time.
TURN_IN_ROUND_TRIPS: Final = 4.0
MOST_TURN_RATIO: Final = 4.0  # Tenants' weights stretch or shorten a turn by at most this.
# A drain wastes the device, and a holder with few requests soon falls idle by itself. So it must pay clearly.
DRAIN_WEIGHT: Final = 10.0
# In the choice of a device. A model that is pushed out often finds another, and so is not away for long.
RATE_WEIGHT: Final = 0.3
POPULARITY_WEIGHT: Final = 0.1
MOST_CROWD: Final = 4.0  # However many of a tenant's requests wait, they gain on others' by only so much.


class Swap:
    """What it would take to bring one resident to its device, for one want."""

    def __init__(self, resident: Resident, swap_s: float, starts_at: float, harm: float, now: float) -> None:
        self.resident = resident
        self.starts_at = starts_at
        self.ready_at = max(now, starts_at) + swap_s
        self.harm = harm
        self.is_overdue = False  # Its want has waited for a whole turn, so no later one may have the device.


def plan_swap(
    want: Want,
    resident: Resident,
    coming: list[Resident],
    backlog: Want | None,
    now: float,
    *,
    has_begun: bool,
) -> Swap | None:
    """Costs a swap, or gives None if it would not help.

    `coming` are on their way for the same want, and `backlog` waits for the device's holder. A swap
    `has_begun` if the holder is draining for it already.
    """
    holder, peers = resident.device.holder(), len(want.serving) + len(coming)
    swap_s = resident.wake.seconds + (holder.drain_s(now) + holder.sleep.seconds if holder else 0.0)
    is_spare = not (holder or resident.device.others_in_place())
    if peers and not _needs_another(want, coming, swap_s, now, is_spare=is_spare):
        return None
    count = _crowd(want) / (1 + peers) ** 2  # The replicas that it has will serve their part.
    starts_at, harm, turn_s = now, 0.0, math.inf
    if holder and holder.replica.limit:
        holder_peers = _peers_of(holder)
        if peers and backlog and holder_peers <= peers:
            return None  # It would only move the queue to the other model.
        round_trip_s = swap_s + resident.replica.run_s + resident.sleep.seconds + holder.wake.seconds
        round_trip_s += holder.cache.seconds
        harm_by_rate = (round_trip_s / (1 + holder_peers)) ** 3 / 3
        rate = holder.rate(now)
        turn_s = _turn_s(want, holder, backlog, round_trip_s, swap_s) * (1 + peers) / (1 + holder_peers)
        if not has_begun and (backlog or holder.is_busy(now)):
            pays_at = want.arrived_at + math.sqrt(DRAIN_WEIGHT * rate * harm_by_rate / count) - swap_s
            starts_at = max(want.arrived_at, holder.awake_since) + turn_s
            starts_at = starts_at if backlog else min(starts_at, pays_at)
        starts_at = _by_priority(want, holder, backlog, starts_at, now)
        if not has_begun:
            harm = (RATE_WEIGHT * rate + POPULARITY_WEIGHT * holder.popularity(now)) * harm_by_rate
    swap = Swap(resident, swap_s, starts_at, harm, now)
    swap.harm += count * (swap.ready_at - want.arrived_at) ** 2
    swap.is_overdue = not peers and now - want.arrived_at >= turn_s
    return swap


def in_order(wants: list[Want], now: float) -> list[Want]:
    """Puts first the wants that have no replica, then higher priorities, and then the greater harm.

    A tenant's weight is divided among its wants, so one that floods many models gains no turns by that.
    """
    top = max([want.priority for want in wants], default=0)
    wants_of = Counter([name for want in wants for name in want.tenants])

    def rank(want: Want) -> tuple[bool, float, float]:
        share = (
            sum([wants_of[name] ** -2 for name in want.tenants]) / len(want.tenants) if want.tenants else 1
        )
        since = max([want.arrived_at, *[each.granted_at for each in want.sleepers]])
        wait_s = now - since + min([each.swap_s for each in want.sleepers])
        harm = want.weight * share * min(_crowd(want), MOST_CROWD) * wait_s**2
        return bool(want.serving), -want.aged_priority(top, now), -harm

    return sorted([want for want in wants if want.sleepers], key=rank)


def _crowd(want: Want) -> float:
    """Counts a want's requests in units of its first. The later ones have waited less."""
    return 1 + (want.count - 1) / 3


def _needs_another(want: Want, coming: list[Resident], swap_s: float, now: float, *, is_spare: bool) -> bool:
    """Says whether a model that has a replica would still have a queue when a further one was ready."""
    if not coming:
        since = max([want.arrived_at, *[each.awake_since for each in want.in_place]])
        if is_spare or now - since > swap_s:
            return True
    if not (run_s := max([each.run_s for each in want.replicas])):
        return False
    arriving = sum([each.replica.room_limit for each in coming])
    slots = arriving + sum([each.room_limit for each in want.serving])
    return want.count > arriving + slots * swap_s / run_s


def _peers_of(holder: Resident) -> int:
    """Counts the other replicas that serve the holder's model now."""
    if not holder.pool:
        return 0
    others = [each for each in holder.pool.serving(holder.model) if each is not holder.replica]
    model = holder.pool.models.find(holder.model)
    return sum([not each.is_resting and rooms.has_loaded(each, model) for each in others])


def _turn_s(want: Want, holder: Resident, backlog: Want | None, round_trip_s: float, swap_s: float) -> float:
    """Gives the longest that a holder may keep a want waiting. That is well before its clients give up."""
    ratio = (backlog.weight if backlog else holder.weight) / want.weight
    ratio = min(MOST_TURN_RATIO, max(1 / MOST_TURN_RATIO, ratio))
    return min(TURN_IN_ROUND_TRIPS * round_trip_s * math.sqrt(ratio), want.patience_s / 2 - swap_s)


def _by_priority(want: Want, holder: Resident, backlog: Want | None, starts_at: float, now: float) -> float:
    """Lets a higher class go at once, and has a lower one wait until it has aged to the holder's."""
    priorities = [backlog.priority] if backlog else []
    if holder.is_busy(now):
        priorities.append(holder.priority)
    if not priorities:
        return starts_at
    if (classes := max(priorities) - want.priority) < 0:
        return now
    return max(starts_at, want.arrived_at + classes * want.pool.settings.priority_ageing)
