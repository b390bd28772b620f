"""The simulator's entry point, and the routers that it knows by name."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from capq.sim.broker_router import BrokerRouter
from capq.sim.floor import floor
from capq.sim.hardware import Hardware
from capq.sim.replay import Replay, Router
from capq.sim.routers import BASELINES
from capq.sim.score import LatencyTarget, Score, score
from capq.sim.workload import Workload

ROUTERS: dict[str, type[Router]] = {"capq": BrokerRouter, **BASELINES}
FLOOR = "floor"  # It is scored like a router.
_DEFAULT_TARGET = LatencyTarget()


def contest(
    router: str,
    workload: Workload,
    fleet: Sequence[Hardware],
    target: LatencyTarget = _DEFAULT_TARGET,
    on_done: Callable[[], object] = lambda: None,
) -> Score:
    """Replays a workload through one router, and scores it. `on_done` is called after each request."""
    if router == FLOOR:
        return score(floor(workload, fleet), target)
    return score(Replay(ROUTERS[router](fleet), fleet, on_done).run(workload), target)
