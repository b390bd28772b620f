"""When a swap pays, and which swap does the least harm.

An idle holder makes way at once. A busy one first has its turn, which is longer the more requests it would
miss while it is away: to serve a request that comes meanwhile costs far less than to bring the model back for
it. Among swaps, harm decides. That is the square of each request's wait, so one long wait is worse than many
short ones. Every time here is a multiple of what the engines were measured to take.

The weights come from `python -m benchmarks.routing.devices`, on other seeds and sizes than it reports.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import Final

from capq.broker.core.devices.device import Resident
from capq.broker.core.devices.wants import Want
from capq.broker.core.fleet import rooms
from capq.broker.core.placement.spare import CALM_S
from capq.protocol.messages import BATCH_PRIORITY

# A turn is counted in round trips: away, and back. With the longest, swapping takes a ninth of the time.
LONGEST_TURN: Final = 4.0
MISSED_IN_SHORTEST_TURN: Final = 3.0  # A holder that would miss more requests gets more than one round trip.
MOST_TURN_RATIO: Final = 4.0  # Tenants' weights stretch or shorten a turn by at most this.
# In the choice of a device. A model that is pushed out often finds another, and so is not away for long.
RATE_WEIGHT: Final = 0.3
POPULARITY_WEIGHT: Final = 0.1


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
    # The later requests have waited less, and the replicas that it has will serve their part.
    count = (1 + (want.count - 1) / 3) / (1 + peers) ** 2
    starts_at, harm, turn_s = now, 0.0, math.inf
    if holder and holder.replica.limit:
        if want.is_batch and _serves_others(holder, backlog, now):
            return None
        backlog = None if backlog and backlog.is_batch and not want.is_batch else backlog
        holder_peers = _peers_of(holder)
        if peers and backlog and holder_peers <= peers:
            return None  # It would only move the queue to the other model.
        round_trip_s = swap_s + resident.replica.run_s + resident.sleep.seconds + holder.wake.seconds
        round_trip_s += holder.cache.seconds
        harm_by_rate = (round_trip_s / (1 + holder_peers)) ** 3 / 3
        rate = holder.rate(now)
        turn_s = _turn_s(want, holder, backlog, round_trip_s, rate) * (1 + peers) / (1 + holder_peers)
        turn_s = min(turn_s, want.patience_s / 2 - swap_s)  # It must end well before clients give up.
        if not has_begun and (backlog or holder.is_busy(now)):
            starts_at = max(want.arrived_at, holder.awake_since) + max(turn_s, holder.swap_s)
        starts_at = _by_priority(want, holder, backlog, starts_at, now)
        if not has_begun:
            harm = (RATE_WEIGHT * rate + POPULARITY_WEIGHT * holder.popularity(now)) * harm_by_rate
    swap = Swap(resident, swap_s, starts_at, harm, now)
    swap.harm += count * (swap.ready_at - want.arrived_at) ** 2
    swap.is_overdue = not peers and now - want.arrived_at >= turn_s
    return swap


def in_order(wants: list[Want], now: float) -> list[Want]:
    """Puts first the wants that have no replica, then higher priorities, and then the longer wait.

    Stranded requests come before all, since no other could have their device until they had ended.
    A tenant's weight is divided among its wants, so one that floods many models gains no turns by that.
    """
    top = max([want.priority for want in wants], default=0)
    wants_of = Counter([name for want in wants for name in want.tenants])

    def rank(want: Want) -> tuple[bool, bool, float, float]:
        share = (
            sum([wants_of[name] ** -2 for name in want.tenants]) / len(want.tenants) if want.tenants else 1
        )
        since = max([want.arrived_at, *[each.granted_at for each in want.sleepers]])
        wait_s = now - since + min([each.swap_s for each in want.sleepers])
        harm = want.weight * share * wait_s**2
        return not want.is_stranded, bool(want.serving), -want.aged_priority(top, now), -harm

    return sorted([want for want in wants if want.sleepers], key=rank)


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


def _serves_others(holder: Resident, backlog: Want | None, now: float) -> bool:
    """Says whether a holder has requests of a higher class than `batch`, or conversations that may return."""
    works = [each for each in holder.works() if each.acquire.priority != BATCH_PRIORITY]
    return bool(works or (backlog and not backlog.is_batch)) or now - holder.others_at < CALM_S


def _peers_of(holder: Resident) -> int:
    """Counts the other replicas that serve the holder's model now."""
    if not holder.pool:
        return 0
    others = [each for each in holder.pool.serving(holder.model) if each is not holder.replica]
    model = holder.pool.models.find(holder.model)
    return sum([not each.is_resting and rooms.has_loaded(each, model) for each in others])


def _turn_s(want: Want, holder: Resident, backlog: Want | None, round_trip_s: float, rate: float) -> float:
    """Gives the time for which a busy holder may keep a want waiting. One with a queue gets the most."""
    trips = min(LONGEST_TURN, max(1.0, math.cbrt(rate * round_trip_s / MISSED_IN_SHORTEST_TURN)))
    ratio = (backlog.weight if backlog else holder.weight) / want.weight
    ratio = min(MOST_TURN_RATIO, max(1 / MOST_TURN_RATIO, ratio))
    return (LONGEST_TURN if backlog else trips) * round_trip_s * math.sqrt(ratio)


def _by_priority(want: Want, holder: Resident, backlog: Want | None, starts_at: float, now: float) -> float:
    """Lets a higher class go at once, and has a lower one wait until it has aged to the holder's."""
    priorities = [backlog.priority] if backlog else []
    if holder.is_busy(now) or (
        holder.priority > want.priority and now - holder.priority_at < holder.memory_s
    ):
        priorities.append(holder.priority)
    if want.is_batch or not priorities:
        return starts_at
    if (classes := max(priorities) - want.priority) < 0:
        return now
    return max(starts_at, want.arrived_at + classes * want.pool.settings.priority_ageing)
