"""The fewest replicas that meet a target."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from capq.sim.score import Score

MAX_REPLICAS = 1024
SETTLED = 0.97  # twice the replicas gained less than 3%, so nothing queues any more


@dataclass(frozen=True)
class Sizing:
    replicas: int | None  # None if no number is enough
    tried: dict[int, Score]


def fewest_replicas(run: Callable[[int], Score], share: float, guess: int) -> Sizing:
    """Doubles from a guess, then bisects. It takes more replicas to be no worse than fewer."""
    too_few, enough = 0, guess
    tried = {guess: run(guess)}
    while tried[enough].on_target < share:
        settled = too_few and tried[enough].mean_finish_s > SETTLED * tried[too_few].mean_finish_s
        if settled or enough >= MAX_REPLICAS:
            return Sizing(None, tried)
        too_few, enough = enough, min(2 * enough, MAX_REPLICAS)
        tried[enough] = run(enough)
    while enough - too_few > 1:
        middle = (too_few + enough + 1) // 2
        tried[middle] = run(middle)
        too_few, enough = (too_few, middle) if tried[middle].on_target >= share else (middle, enough)
    return Sizing(enough, dict(sorted(tried.items())))
