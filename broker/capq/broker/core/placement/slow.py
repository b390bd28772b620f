"""Gives less work to the replicas that decode slowly, whatever the pool's rule is."""

from __future__ import annotations

from capq.broker.core.fleet.members import Pool, Replicas


def without_slow(pool: Pool, eligible: Replicas) -> Replicas:
    """Leaves out each slow replica that has a request, as long as another replica has room.

    An idle one stays, so that one request at a time goes on testing it.
    """
    busy = [each for each in pool.slow if each.slots_used and each in eligible]
    if not busy:
        return eligible
    others = eligible.copy()
    for replica in busy:
        del others[replica]
    return others if pool.has_room_among(others) else eligible
