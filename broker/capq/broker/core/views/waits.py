"""Puts into words why a request waits, or waited.

Who went ahead of it is worked out from the other leases when someone asks, so that a grant records nothing.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from capq.broker.core.devices.turns import DeviceTurns
from capq.broker.core.fleet.members import Pool, Replica, Replicas
from capq.broker.core.ledger import LeaseRecord
from capq.broker.core.placement.plan import HoldReason
from capq.broker.core.queue.queue import Queue
from capq.broker.core.targets import Targets
from capq.broker.core.views.turns import awaited_turn, past_turn
from capq.engines.models import may_serve
from capq.protocol.enums import RefusalReason, ReplicaState
from capq.protocol.messages import DECODE, PREFILL

NOTICEABLE_WAIT_S = 0.001

_HOLDS = {
    HoldReason.PREFILL: "its best replica, {}, was busy with other prompts; cheaper prompts go first",
    HoldReason.SLOT: "{} had its prompt cached but no free slot, and waiting cost less than recomputing",
    HoldReason.MEMORY: "its best replica, {}, had no room in its KV memory",
    HoldReason.MODEL: "it was not its model's turn on any replica that had a free slot",
    HoldReason.ROOM: "no replica had room for its model, or for it in the context that its slots share",
    HoldReason.PROVIDER: "its provider had asked for a pause, or had told that its rate was used up",
    HoldReason.BUDGET: "its tenant's running requests could have used up what was left of its budget",
    HoldReason.BATCH: "it is of the class batch, and others left no slot, prefill time or memory for it",
    HoldReason.PREFILL_SLOT: "every prefill replica was full",
    HoldReason.DECODE_MEMORY: "no decode replica had room in its KV memory",
    HoldReason.PLACE: "conversations had outgrown the caches by {shortfall}, and it was in line for a place",
}
_ELSEWHERE = "it did not queue here; the wait came before an earlier try, or while the broker was away"
_RECOVERY = "the broker had just started, and was waiting for frontends to declare what they run"


def obstacle(lease: LeaseRecord, queue: Queue, turns: DeviceTurns, now: float, *, recovering: bool) -> str:
    """Says what keeps a waiter from a slot now."""
    group, pool = queue.waiting[lease].lane.group, queue.pool
    if recovering:
        return "the broker has just started, and waits for frontends to declare what they run"
    if not group.replicas:
        only = group.needs.only
        return ("" if only else pool.models.why_withheld(lease.acquire.model)) or _why_none(pool, only)
    if (pool.has_devices or pool.has_rooms) and (turn := awaited_turn(lease, group.replicas, turns, now)):
        return turn
    if not pool.has_room_among(group.replicas):
        return _why_full(pool, group.replicas)
    # Only a hold leaves a slot free. If none is recorded, the waiter stands behind one that is held.
    return _hold(lease) or "slots are free, but the replicas are busy with the prompts ahead of it"


def awaiting_budget(queue: Queue, at: float) -> dict[str, int]:
    """Counts by tenant the waiters whose budgets have no room. A lane's first stands for all of that lane."""
    counts: dict[str, int] = {}
    for lane in (lane for group in queue.groups.values() for lane in group.lanes.values()):
        if (account := lane.account) and account.budget.is_set and not account.budget.has_room(at):
            charge = next(iter(lane.parked or lane.waiters)).lease.charge
            if charge and charge.needs_reservation:
                counts[account.name] = counts.get(account.name, 0) + len(lane.parked) + len(lane.waiters)
    return counts


def how_it_came(lease: LeaseRecord, earlier: LeaseRecord, targets: Targets) -> str:
    """Names the target that a request has left for this one, if it has left one."""
    if earlier.acquire.target == lease.acquire.target or not (found := targets.find(earlier.acquire.target)):
        return ""
    name, target = found
    has_overflowed = (
        target.max_wait_s and earlier.refusal and earlier.refusal.reason is RefusalReason.OVERFLOW
    )
    limit = f", whose max_wait is {round(target.max_wait_s, 3):g} s" if has_overflowed else ""
    return f"it asked for {name!r}, and came here from pool {target.pool!r}{limit}"


def why_waited(
    lease: LeaseRecord,
    queue: Queue | None,
    others: Collection[LeaseRecord],
    turns: DeviceTurns,
    now: float,
    *,
    recovering: bool,
    origin: str,
) -> str:
    """Gives every reason for a lease's wait. `others` are the leases that may have been granted meanwhile."""
    if queue and lease in queue.waiting:
        reasons = [
            *_overtaken(lease, _granted_meanwhile(lease, others, now)),
            obstacle(lease, queue, turns, now, recovering=recovering),
        ]
    elif lease.waited_s(now) < NOTICEABLE_WAIT_S:
        reasons = [_hold(lease)]
    elif not lease.has_queued:
        reasons = [] if origin else [_ELSEWHERE]
    else:
        granted = _granted_meanwhile(lease, others, lease.wait_ended_at)
        reasons = _past_reasons(lease, granted, past_turn(lease, others, turns))
    return "; ".join(filter(None, [origin, *reasons]))


def _past_reasons(lease: LeaseRecord, granted: list[LeaseRecord], turn: str) -> list[str]:
    hold = lease.plan.hold if lease.plan else None
    reasons = [
        _RECOVERY * lease.met_recovery,
        "no replica that could serve it was up" * (lease.lacked_replica and not lease.met_recovery),
        turn,
        "" if turn and hold and hold.reason is HoldReason.MODEL else _hold(lease),
        _held_to("its replica was", lease.lowered_limit) if lease.lowered_limit else "",
    ]
    earlier = sum(each.arrived_at < lease.arrived_at for each in granted)
    if not (overtaken := list(_overtaken(lease, granted))):  # Those that came in one message share its time.
        earlier += sum(each.arrived_at == lease.arrived_at for each in granted)
    if not any(reasons) and (2 * earlier >= len(granted) or not overtaken):  # It mostly stood in line.
        ahead = f", with {_requests(earlier)} ahead of it" if earlier else ""
        reasons.append(f"no replica that could serve it had a free slot{ahead}{_learned([lease.replica])}")
        if 2 * earlier < len(granted):
            later = _requests(len(granted) - earlier)
            reasons.append(f"{later} that came after it went first, as one with a cheaper prompt may")
    return [*reasons, *overtaken]


def _hold(lease: LeaseRecord) -> str:
    plan = (lease.prefill or lease).plan
    if not (plan and (hold := plan.hold)):
        return ""
    reason = HoldReason.PLACE if plan.line_size else hold.reason  # A hold after the line is short beside it.
    shortfall = f"{max(plan.shortfall, 0.01):.0%}"
    return _HOLDS[reason].format(hold.rank and hold.rank.replica.url, shortfall=shortfall)


def _granted_meanwhile(lease: LeaseRecord, others: Iterable[LeaseRecord], until: float) -> list[LeaseRecord]:
    """Lists the requests that got a replica for a lease's model while that lease waited."""
    model = lease.listed_model()
    return [
        each
        for each in others
        if lease.arrived_at < each.wait_ended_at < until
        and each.pool is lease.pool
        and each.replica
        and not each.acquire.to_fallback
        and (not model or may_serve(each.replica.facts, model))
    ]


def _overtaken(lease: LeaseRecord, granted: list[LeaseRecord]) -> Iterator[str]:
    """Says who came later than a lease and went first, and by what right."""
    own, later = lease.acquire, [each.acquire for each in granted if each.arrived_at >= lease.arrived_at]
    if outranking := sum(each.priority > own.priority for each in later):
        yield f"{_requests(outranking)} of a higher priority went first"
    if rivals := Counter(
        each.tenant for each in later if each.priority <= own.priority and each.tenant != own.tenant
    ):
        name = rivals.most_common(1)[0][0]
        whose = f"tenant {name}" if len(rivals) == 1 else f"other tenants, most of them {name}'s,"
        yield f"tenants take turns, and {_requests(rivals.total())} of {whose} went first"


def _why_none(pool: Pool, only: Replica | None) -> str:
    if only:
        return f"only {only.url} can serve it, and that is not up"
    if stalled := next((each for each in pool.replicas if each.stalled_ranks), None):
        return f"{stalled.url} seems to have stalled, and no other replica that can serve it is up"
    if any(each.needs_prefiller and each.limit for each in pool.replicas):
        return "no prefill replica is up, and the decode replicas need one"
    if not any(each.state is ReplicaState.UP for each in pool.replicas):
        return "no replica of its pool is up"
    return "no replica that can serve it is up"


def _why_full(pool: Pool, replicas: Replicas) -> str:
    if resting := sum(each.is_resting for each in replicas):
        return f"every replica that can serve it is at its capacity, or waits for its device ({resting:,})"
    if lowered := next((each for each in replicas if each.limit < each.capacity), None):
        return f"no slot is free, and {_held_to(f'{lowered.url} is', lowered.limit)}"
    kind = "decode replica" if all(each.role == DECODE for each in replicas) else "replica"
    has_other_room = any(each.role != PREFILL for each in pool.free)
    slots_are_free = ", though others have free slots" if has_other_room else ""
    return f"every {kind} that can serve it is at its capacity{slots_are_free}{_learned(replicas)}"


def _held_to(subject: str, limit: int) -> str:
    return f"{subject} held to {_requests(limit)} at once, having just joined, failed or refused one"


def _learned(replicas: Iterable[Replica | None]) -> str:
    """Tells of a capacity that nobody has configured, since that may be a surprise."""
    replica = next((each for each in replicas if each and each.limiter.learner), None)
    return (
        f" (the capacity of {replica.url} is {replica.capacity}: {replica.limiter.source})" if replica else ""
    )


def _requests(count: int) -> str:
    return f"{count:,} request{'s' * (count != 1)}"
