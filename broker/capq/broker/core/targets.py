"""The names under `models`, and what has become of the requests at each of their targets."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Final

from capq.broker.core.histogram import Histogram
from capq.broker.core.ledger import LeaseRecord
from capq.config.models import ModelConfig, TargetConfig
from capq.protocol.enums import Outcome, RefusalReason
from capq.protocol.keys import key_of
from capq.protocol.messages import ModelRoute, TargetRoute

LEAST_WAIT_S: Final = 1e-6  # It stands for a `max_wait` of 0, since 0 means that there is none.


class TargetCounts:
    """What one target has done with the requests for one name. Each try counts."""

    def __init__(self) -> None:
        self.served = self.failed = self.overflowed = 0
        self.prompt_tokens = self.output_tokens = 0
        self.answer_s = 0.0  # From the grant, summed over those that were served.
        self.first_tokens = Histogram()  # From the request's arrival.


class Targets:
    def __init__(self) -> None:
        self.routes: tuple[ModelRoute, ...] = ()
        self.counts: dict[int, TargetCounts] = {}  # By `TargetRoute.key`.

    def configure(self, models: Mapping[str, ModelConfig]) -> None:
        """Applies the settings. A target that stays keeps its counts."""
        self.routes = tuple(
            ModelRoute(name, tuple(_route(name, each) for each in model.targets if each.weight != 0))
            for name, model in models.items()
        )
        keys = [target.key for route in self.routes for target in route.targets]
        self.counts = {key: self.counts.get(key) or TargetCounts() for key in keys}

    def find(self, key: int) -> tuple[str, TargetRoute] | None:
        """Finds a target, with its name under `models`."""
        return next(((m.name, each) for m in self.routes for each in m.targets if each.key == key), None)

    def count(self, lease: LeaseRecord) -> None:
        """Takes a lease that has ended."""
        counts, release = self.counts.get(lease.acquire.target), lease.release
        if not counts or lease.acquire.tokenless:
            return
        if refusal := lease.refusal:
            counts.overflowed += refusal.reason is RefusalReason.OVERFLOW and not lease.acquire.stays
            counts.failed += refusal.reason not in (RefusalReason.OVERFLOW, RefusalReason.RATE_LIMITED)
        elif release and release.outcome is Outcome.SERVED:
            counts.served += 1
            counts.prompt_tokens += release.prompt_tokens
            counts.output_tokens += release.output_tokens
            counts.answer_s += lease.ended_at - lease.wait_ended_at
        elif release and release.outcome is not Outcome.UNSPECIFIED:
            counts.failed += 1
        if lease.first_token_s:
            counts.first_tokens.add(lease.wait_ended_at - lease.arrived_at + lease.first_token_s)


def _route(name: str, target: TargetConfig) -> TargetRoute:
    max_wait_s = 0.0 if target.max_wait is None else max(target.max_wait, LEAST_WAIT_S)
    key = key_of(f"{name}\0{target.pool}\0{target.model or ''}")
    return TargetRoute(key, target.pool, target.model or "", max_wait_s, target.weight or 0.0)
