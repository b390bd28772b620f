"""One request's leases. It holds at most one at a time, and goes from target to target as they fail."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from time import monotonic
from typing import Final, Protocol

from msgspec.structs import replace

from capq.admission import paths
from capq.admission.acquires import acquire_for, may_split
from capq.admission.admission import Admission
from capq.admission.request import ClientRequest
from capq.admission.turns import Turns
from capq.apis import errors
from capq.apis.errors import TOO_LONG, HttpError
from capq.apis.http import Headers
from capq.protocol.enums import RefusalReason, ReplicaState
from capq.protocol.messages import (
    BATCH_PRIORITY,
    RESUMING_PRIORITY,
    Acquire,
    Refusal,
    Remarks,
    ReplicaInfo,
    TargetRoute,
)
from capq.session.leases import OwnLease
from capq.session.routes import Target
from capq.session.unreachable import FIRST_PAUSE_S

LEAST_PATIENCE_S: Final = 0.001  # Zero would mean that the client has not said.
_MAY_SERVE: Final = (ReplicaState.UP, ReplicaState.EJECTED)
_OF_WAITING: Final = (RefusalReason.OVERFLOW, RefusalReason.QUEUE_FULL, RefusalReason.QUEUE_TIMEOUT)
# After one of these another target may still serve. NO_REPLICA is one too, but a stall is first waited out.
_OF_ONE_TARGET: Final = (
    *_OF_WAITING,
    *(RefusalReason.UNKNOWN_POOL, RefusalReason.PROVIDER_LIMITED, RefusalReason.INSUFFICIENT_QUOTA),
)

Suits = Callable[[ReplicaInfo], bool]
"""Says whether a replica could do better than the one that has failed."""


class TicketListener(Protocol):
    def granted(self, lease: OwnLease) -> None: ...

    def preempted(self) -> None:
        """The broker asks for its slot back."""

    def refused(self, error: HttpError) -> None:
        """The request gets no further lease, or must give up the one that it has."""


class Ticket:
    """A request's place at its present target, and the targets that it has left to try."""

    __deletable__ = ("_listener",)

    acquire: Acquire  # For the present target. It is set by `start`.

    def __init__(
        self,
        admission: Admission,
        request: ClientRequest,
        targets: tuple[Target, ...],
        listener: TicketListener,
    ) -> None:
        self.request = request
        self.target = targets[0]
        self.is_known_route = False  # It is a route of an API or an engine, under its pool's prefix.
        self.router_headers: Headers = []  # From the pool's outside router.
        self.lease: OwnLease | None = None
        self.tried: tuple[str, ...] = ()  # The replicas that it has moved away from.
        self.other_tries = 0  # Those that `tried` does not show, since their replicas may get it again.
        self.retries = targets[0].pool.retries  # Over all its targets.
        self.queued_s = 0.0  # Over all its leases that have been granted or given up.
        self.leaves_at = math.inf  # When its client has said that it will give up.
        self.is_requeued = False  # It was preempted, and has had no slot since.
        self._admission = admission
        self._driver = admission.driver
        self._routes = admission.driver.session.routes
        self._listener = listener
        self._later = targets[1:]
        self._turns: Turns | None = None
        self._last_error: HttpError | None = None
        self._is_resuming = False
        self._is_slotless = False  # It is counted among the requests that take no slot.
        self._task: asyncio.Task[object] | None = None

    @property
    def has_fallback(self) -> bool:
        return any(target.is_fallback for target in self._later)

    @property
    def has_other_rank(self) -> bool:
        """Whether its replica has ranks that have stalled, and others that work."""
        info = self._routes.replicas.get(self.lease.replica) if self.lease else None
        return bool(info and info.stalled_ranks and info.state is ReplicaState.UP)

    def is_stalled(self, info: ReplicaInfo) -> bool:
        """Says whether the broker guesses that its rank or its model has stopped on its replica."""
        if info.stalled_ranks:  # It has no rank if it was granted while the broker was away.
            rank = self.lease.rank if self.lease else None
            return info.state is ReplicaState.DOWN or rank in info.stalled_ranks
        models = info.stalled_models
        return bool(models) and self._routes.facts(self.target.pool).models.find(self.acquire.model) in models

    def start(self) -> None:
        self._ask_at(self.target)

    def keep_to_model(self) -> None:
        """Gives up the targets that may have another model, since the client has part of an answer."""
        self._is_resuming = True
        self._later = tuple(t for t in self._later if t.model == self.target.model and not t.is_fallback)

    def other_replicas(self, target: Target | None = None, *, prefilling: bool = False) -> list[ReplicaInfo]:
        """Lists a target's replicas that are up and that it has not tried, or those that could prefill it."""
        routes, target = self._routes, target or self.target
        pool, avoided = routes.pools.get(target.pool.name), self._avoided_at(target, prefilling=prefilling)
        if not pool or target.is_fallback:
            return []
        urls = routes.up(pool, target.name, prefilling=prefilling)
        return [routes.replicas[url] for url in urls if url not in avoided]

    def _avoided_at(self, target: Target, *, prefilling: bool = False) -> tuple[str, ...]:
        """Lists the replicas that it has tried or cannot use. For another model, each gets a new chance."""
        lease = self.lease
        current = (lease.prefill or lease if prefilling else lease).replica if lease else ""
        return (*self.acquire.exclude, *self.tried, current) if target.model == self.target.model else ()

    def later_target(self, suits: Suits) -> Target | None:
        """Gives the next of its model's targets that may serve it. An ejected replica may want a trial."""
        for target in self._later if self.target.listed else ():
            pool, avoided = self._routes.pools.get(target.pool.name), self._avoided_at(target)
            infos = [
                self._routes.replicas[url] for url in (pool.replicas if pool else ()) if url not in avoided
            ]
            if any(info.state in _MAY_SERVE and suits(info) for info in infos):
                return target
        return None

    def next_target(self, suits: Suits) -> Target | None:
        """Gives the first target, from the present one on, that has a replica which suits."""
        return next((t for t in (self.target, *self._later) if any(map(suits, self.other_replicas(t)))), None)

    def acquire_elsewhere(self, target: Target, suits: Suits) -> Acquire:
        """Describes a request for a replica that it has not tried, and that suits."""
        acquire = self.acquire if target is self.target else acquire_for(self._routes, self.request, target)
        unfit = [info.url for info in self.other_replicas(target) if not suits(info)]
        tried = (*self.tried, *([self.lease.replica] if self.lease else []))
        exclude = (*acquire.exclude, *unfit, *(tried if target.model == self.target.model else ()))
        priority = RESUMING_PRIORITY if self._is_resuming else acquire.priority
        return replace(acquire, exclude=tuple(dict.fromkeys(exclude)), priority=priority, is_retry=True)

    def move(
        self, error: HttpError, suits: Suits, *, doubted: str, has_prefill: bool, runs_alone: bool = False
    ) -> None:
        """Asks for another replica, once its lease is given up. If there is none, it fails with `error`."""
        self._last_error, self.acquire = error, replace(self.acquire, runs_alone=runs_alone)
        target = self.next_target(suits) or next((t for t in self._later if t.is_fallback), self.target)
        if target is not self.target:
            return self._ask_at(target, suits, doubted)
        acquire = self.acquire = self.acquire_elsewhere(target, suits)
        return self._ask(replace(acquire, doubted=doubted, splits=acquire.splits and not has_prefill))

    def go_on(self, error: HttpError, suits: Suits, doubted: str) -> None:
        """Gives up its target for the one that `later_target` has named."""
        self._last_error = error
        self._ask_at(self.later_target(suits) or self._later[0], suits, doubted)

    def start_over(self, error: HttpError, granted_at: float, pause_s: float) -> None:
        """Asks for any replica of its target after a pause, in which the broker can find the last down."""
        self._last_error = error

        async def ask_again() -> None:
            await asyncio.sleep(max(pause_s, FIRST_PAUSE_S))
            self.queued_s += monotonic() - granted_at  # So the queue timer ends a row of failed tries too.
            self.tried = ()
            self._ask_at(self.target)  # It asks as a new request, since its tenant has had the charge back.

        self._task = self._admission.start_step(ask_again, self._listener.refused)

    def queue_again(self) -> None:
        """Asks anew after it was preempted. It keeps its age, and the same replica may get it."""
        self.tried, self.is_requeued = self.tried[:-1], True
        self.acquire = replace(self.acquire, is_retry=True)
        self._ask(self.acquire)

    def take_lease(self) -> OwnLease:
        """Gives its lease to the caller, who must release it."""
        lease, self.lease = self.lease, None
        assert lease
        if lease.replica:
            self.tried += (lease.replica,)
        else:
            self.queued_s = lease.waited_s(monotonic())
        return lease

    def close(self) -> None:
        """Stops asking. Its lease, if it has one, is the caller's to release."""
        del self._listener  # The cycle would wait for the garbage collector.
        if self._is_slotless:
            self._admission.slotless.closed(self.request.tenant.name)
        if self._task:
            self._task.cancel()

    def _ask_at(self, target: Target, suits: Suits | None = None, doubted: str = "") -> None:
        """Goes to a target. `suits` is for a request that a replica has failed."""
        pool, request = target.pool, self.request
        try:
            acquire = (
                self.acquire_elsewhere(target, suits) if suits else acquire_for(self._routes, request, target)
            )
        except HttpError as error:
            others = self._later = tuple(each for each in self._later if each is not target)
            if target.listed and others:
                return self._ask_at(others[0], suits)
            # What befell it at a target that would take it says more than that the last would not.
            return self._listener.refused(self._last_error or error if target.listed else error)
        self.acquire, acquire.doubted = acquire, doubted
        if self._later:  # Its present target is among them if it has overflowed, and no other would take it.
            self._later = tuple(each for each in self._later if each is not target)
        if target.model != self.target.model:
            self.other_tries += len(self.tried)
            self.tried = ()
        if acquire.pin or acquire.replica:  # Only one replica can serve it, which a later pool may have.
            self._later = tuple(each for each in self._later if acquire.pin and not each.is_fallback)
        self.target, self.is_known_route = target, request.endpoint.is_route_under(pool.route_prefix)
        if not pool.outside_router or acquire.replica or not self.other_replicas():
            return self._ask(acquire)

        async def ask_outside_router() -> None:
            acquire.replica, self.router_headers = await self._admission.ask_outside_router(pool, request)
            self._later = ()
            self._ask(acquire)

        self._task = self._admission.start_step(ask_outside_router, self._listener.refused)
        return None

    def _ask(self, acquire: Acquire) -> None:
        if (acquire.tokenless or acquire.to_fallback) and not self._is_slotless:
            if error := self._admission.slotless.admit(self.request.tenant, acquire):
                return self._listener.refused(error)
            self._is_slotless = True
        acquire.waited_s, now = self.queued_s, monotonic()
        if self.leaves_at < math.inf:
            acquire.patience_s = self.queued_s + max(LEAST_PATIENCE_S, self.leaves_at - now)
        if self.target.listed:
            self._limit_wait(acquire, self.target.listed, now)
        self.lease = self._driver.acquire(acquire, self._lease_changed, now)
        return None

    def _limit_wait(self, acquire: Acquire, listed: TargetRoute, now: float) -> None:
        """Says how long it may wait at one of its model's own targets."""
        acquire.target, acquire.has_next_target = listed.key, bool(self._later)
        acquire.max_wait_s, acquire.stays = 0.0, False
        if acquire.pin or self._is_resuming or not self._worth_leaving_for():
            return
        wait_s, stays = (
            self._turns.wait_at(self.target, self._later) if self._turns else (listed.max_wait_s, False)
        )
        if wait_s:
            for_this_target_s = max(LEAST_PATIENCE_S, (self.leaves_at - now) / 2)  # The next needs time too.
            acquire.max_wait_s = self.queued_s + (wait_s if stays else min(wait_s, for_this_target_s))
            acquire.stays = stays

    def _worth_leaving_for(self) -> tuple[Target, ...]:
        """Lists the targets to which it may go because its wait is too long.

        The class `batch` waits by design, so it goes to a provider only if its own target cannot serve.
        `batch_routes.for_line` is stricter with the lines of a batch.
        """
        if self.acquire.priority != BATCH_PRIORITY or self.target.pool.provider or not self.other_replicas():
            return self._later
        return tuple(each for each in self._later if not each.pool.provider)

    def _lease_changed(self, lease: OwnLease) -> None:
        if lease.refusal:
            return self._refused(lease, lease.refusal)
        if lease.aborted:
            cause = "the broker is away, and on_broker_loss is abort"
            return self._listener.refused(HttpError(503, "broker_lost", cause))
        self.queued_s = lease.waited_s(lease.granted_at)
        if lease.is_preempted:  # That may have come together with its grant.
            return self._listener.preempted()
        if not self.is_known_route and self._reaches_control_route(lease):
            return self._listener.refused(paths.not_allowed(self.target.pool))
        self.is_requeued = False
        if lease.prefill or not self._lacks_prefill(lease):
            return self._listener.granted(lease)
        self._driver.release(lease, remarks=Remarks(continues=True))
        self.acquire = replace(self.acquire, splits=True, is_preemptible=False)
        return self._ask(replace(lease.acquire, splits=True, is_preemptible=False))

    def _lacks_prefill(self, lease: OwnLease) -> bool:
        """Finds a request that queued before the engines had told their roles, and that must be split."""
        routes, pool = self._routes, self.target.pool
        return (
            routes.needs_prefiller(lease.replica)
            and not (lease.acquire.splits or lease.acquire.pin or lease.acquire.to_fallback)
            and may_split(routes, routes.pools.get(pool.name, pool), self.request)
        )

    def _reaches_control_route(self, lease: OwnLease) -> bool:
        """Checks the path again, since the request may have queued before any engine was known."""
        routes, head, pool = self._routes, self.request.head, self.target.pool
        if pool.trust_clients or not ((info := routes.replicas.get(lease.replica)) and info.engine):
            return False
        return not paths.is_allowed(pool, head, paths.with_engine_routes(routes, head, self.request.endpoint))

    def _has_way_on(self) -> bool:
        return any(target.is_fallback or self.other_replicas(target) for target in self._later)

    def _has_stalled_replica(self) -> bool:
        pool = self._routes.pools.get(self.target.pool.name)
        return bool(pool and any(self._routes.replicas[url].stalled_ranks for url in pool.replicas))

    def _refused(self, lease: OwnLease, refusal: Refusal) -> None:
        reason = refusal.reason
        later = self._worth_leaving_for() if reason in _OF_WAITING else self._later
        has_way_on = bool(later) or reason is RefusalReason.OVERFLOW  # It may come round again.
        if reason is RefusalReason.NO_REPLICA:
            self._found_no_replica(lease, refusal)
        elif self.target.listed and has_way_on and reason in _OF_ONE_TARGET:
            self._go_past(lease, reason)
        else:
            # An engine's words for "too long" are of more use to a client than what befell it afterwards.
            earlier = self._last_error if reason in _OF_ONE_TARGET else None
            self._listener.refused(
                earlier if earlier and earlier.code == TOO_LONG else errors.refused(refusal)
            )

    def _found_no_replica(self, lease: OwnLease, refusal: Refusal) -> None:
        """Asks its target again if a replica may wake or come back for it. Else it goes on, or fails."""
        acquire, pool = self.acquire, self.target.pool
        may_wake = acquire.tokenless and self._routes.facts(pool).has_devices
        may_queue = acquire.tokenless and pool.when_down == "wait" and not (self.tried or self._later)
        awaits_stall = (
            not (may_wake or acquire.waits_out_stall or self._has_way_on()) and self._has_stalled_replica()
        )
        if awaits_stall:
            self.queued_s, acquire = lease.waited_s(monotonic()), replace(acquire, waits_out_stall=True)
        if may_wake or may_queue or awaits_stall:
            # Only a request for a slot can wake a replica or wait for one.
            self.acquire = replace(acquire, tokenless=False)
            self._ask(self.acquire)
        elif self._later:
            self._go_past(lease, refusal.reason)
        else:
            self._listener.refused(self._last_error or errors.refused(refusal))

    def _go_past(self, lease: OwnLease, reason: RefusalReason) -> None:
        """Asks the next target, after a refusal. One that it has left for its wait comes round again."""
        self.queued_s, self.lease = lease.waited_s(monotonic()), None
        if reason is RefusalReason.OVERFLOW:
            self._turns = self._turns or Turns()
            self._turns.overflowed(self.target)
            self._later += (self.target,)
        if reason in _OF_WAITING:  # The others stay, in case all these fail.
            first = self._worth_leaving_for()
            self._later = (*first, *[t for t in self._later if not any(t is each for each in first)])
        self._ask_at(self._later[0], (lambda _: True) if self.acquire.is_retry else None)
