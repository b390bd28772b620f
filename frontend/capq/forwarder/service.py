"""The exchange with the model's service, and what the broker knows of that service's health."""

from __future__ import annotations

from capq.client.routes import RouteTable
from capq.forwarder.errors import DetailError, translated
from capq.frontend.errors import HttpError
from capq.frontend.exchange import Exchange
from capq.protocol.messages import Outcome, ReplicaState


class ServiceExchange(Exchange):
    """An ordinary exchange, whose errors have llm-engine's shape."""

    error: DetailError | None = None  # tells capq's errors from the service's

    def route(self) -> None:
        if is_starting(self.worker.routes):  # the broker would say that its queue is full
            self.worker.unrouted[self] = None
        else:
            super().route()

    def fail(self, error: HttpError, outcome: Outcome = Outcome.UNSPECIFIED) -> None:
        self.error = translated(error)
        super().fail(self.error, outcome)


def is_starting(routes: RouteTable) -> bool:
    """Until the first probe ends."""
    return not routes.replicas or any(
        info.state is ReplicaState.STARTING for info in routes.replicas.values()
    )


def is_up(routes: RouteTable) -> bool:
    return any(info.state is ReplicaState.UP for info in routes.replicas.values())
