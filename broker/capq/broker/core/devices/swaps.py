"""When a swap pays, and which swap does the least harm.

Harm is the square of a request's wait, so one long wait is worse than several short ones. A swap is due when
those who wait for it have come to as much harm as the holder's requests are expected to, while it is away.
Every time here is a multiple of what the engines were measured to take, so nothing is tuned to hardware.
"""

from __future__ import annotations

import math
from typing import Final

from capq.broker.core.devices.device import Resident
from capq.broker.core.devices.wants import Want
from capq.broker.core.fleet import rooms

# A model that is busy keeps its device for so many round trips. Swapping then takes a ninth of the time.
TURN_IN_ROUND_TRIPS: Final = 4.0
MOST_TURN_RATIO: Final = 4.0  # Tenants' weights stretch or shorten a turn by at most this.
POPULARITY_WEIGHT: Final = 0.3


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
    # The later ones have waited less, and replicas that it has already will serve their part.
    count = (1 + (want.count - 1) / 3) / (1 + peers) ** 2
    starts_at, harm, turn_s = now, 0.0, math.inf
    if holder and holder.replica.limit:
        holder_peers = _peers_of(holder)
        if peers and backlog and holder_peers <= peers:
            return None  # It would only move the queue to the other model.
        round_trip_s = swap_s + resident.replica.run_s + resident.sleep.seconds + holder.wake.seconds
        round_trip_s += holder.cache.seconds
        harm_by_rate = (round_trip_s / (1 + holder_peers)) ** 3 / 3
        harm = holder.rate(now) * harm_by_rate
        pays_at = math.inf if backlog else want.arrived_at + math.sqrt(harm / count) - swap_s
        turn_s = _turn_s(want, holder, backlog, round_trip_s, swap_s) * (1 + peers) / (1 + holder_peers)
        turn_ends_at = max(want.arrived_at, holder.awake_since) + turn_s
        # It stays for as long as it took to come, or one client's pause between requests could end each turn.
        starts_at = max(min(pays_at, turn_ends_at), holder.awake_since + holder.swap_s)
        starts_at = _by_priority(want, holder, backlog, now if has_begun else starts_at, now)
        harm = 0.0 if has_begun else harm + POPULARITY_WEIGHT * holder.popularity(now) * harm_by_rate
    swap = Swap(resident, swap_s, starts_at, harm, now)
    swap.harm += count * (swap.ready_at - want.arrived_at) ** 2
    swap.is_overdue = not peers and now - want.arrived_at >= turn_s
    return swap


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
    if holder.works() or now - holder.granted_at < holder.swap_s:
        priorities.append(holder.priority)
    if not priorities:
        return starts_at
    if (classes := max(priorities) - want.priority) < 0:
        return now
    return max(starts_at, want.arrived_at + classes * want.pool.settings.priority_ageing)
