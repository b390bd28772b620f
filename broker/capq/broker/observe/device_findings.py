"""What looks wrong where models take turns on devices, and which waits are only the cost of those turns."""

from __future__ import annotations

from capq.v1 import broker_pb2 as pb

LONG_TURN_WAIT_S = 10.0
USUAL_SWAPS = 2  # A request may arrive just as its model leaves, and so wait for it to go and return.

SLEEPLESS_ADVICE = "Restart it so that it can sleep, or take its `device` away."
SWAPPING_ADVICE = "Its models take turns on devices. Add a device, or give a busy model one of its own."


def sleepless(replica: pb.ReplicaStatus) -> str:
    """Says that a replica cannot sleep, if that is so."""
    if not (turn := replica.turn).obstacle:
        return ""
    return f"{replica.url} cannot sleep, so models cannot take turns on device {turn.device}: {turn.obstacle}"


def has_woken(pool: pb.PoolStatus, within_s: float) -> bool:
    turns = (each.turn for each in pool.replicas if each.HasField("turn"))
    return any(each.HasField("woke_ago_s") and each.woke_ago_s <= within_s for each in turns)


def waits_for_swaps(pool: pb.PoolStatus, long_wait_s: float) -> bool:
    """Says whether swaps explain a pool's queue, or else its recent waits."""
    if pool.awaiting_turn and 2 * pool.awaiting_turn >= pool.waiting:
        return True
    return has_woken(pool, pool.longest_wait_s if pool.longest_wait_s > long_wait_s else pool.recent.span_s)


def long_turn_wait_s(pool: pb.PoolStatus) -> float:
    """Gives the wait past which a pool that swaps has too few devices."""
    swap_s = max(each.turn.wake_s + each.turn.sleep_s for each in pool.replicas)
    return max(LONG_TURN_WAIT_S, USUAL_SWAPS * swap_s)
