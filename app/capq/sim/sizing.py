"""The fewest replicas that meet a target."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from capq.sim.score import Score

MAX_REPLICAS = 1024
PLATEAU = 0.97  # If twice the replicas gain less than 3%, nothing queues and more will not help.


@dataclass(frozen=True)
class Sizing:
    replicas: int | None  # None if no number is enough
    tried: dict[int, Score]


def fewest_replicas(run: Callable[[int], Score], share: float, guess: int, least: int = 1) -> Sizing:
    """Searches by doubling a guess and then bisecting. It assumes that more replicas are never worse."""
    too_few, enough = least - 1, guess
    tried = {guess: run(guess)}
    while tried[enough].on_target < share:
        is_flat = too_few in tried and tried[enough].mean_finish_s > PLATEAU * tried[too_few].mean_finish_s
        if is_flat or enough >= MAX_REPLICAS:
            return Sizing(None, tried)
        too_few, enough = enough, min(2 * enough, MAX_REPLICAS)
        tried[enough] = run(enough)
    while enough - too_few > 1:
        middle = (too_few + enough + 1) // 2
        tried[middle] = run(middle)
        too_few, enough = (too_few, middle) if tried[middle].on_target >= share else (middle, enough)
    return Sizing(enough, dict(sorted(tried.items())))
