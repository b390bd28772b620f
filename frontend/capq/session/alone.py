"""What a session starts or refuses by itself: all while it is out of touch, and else what needs no slot."""

from __future__ import annotations

from capq.protocol.enums import RefusalReason
from capq.protocol.messages import BATCH_PRIORITY, Acquire, PoolRoute, Refusal, Rejection, Release
from capq.session.leases import OwnLease
from capq.session.limits import OwnLimits
from capq.session.state import SessionState, declaration, needs_pin


class Alone:
    """Serves waiters in their order, within the worker's shares of slots, rates and budgets."""

    def __init__(self, state: SessionState) -> None:
        self._state = state

    def acquire(self, lease: OwnLease, now: float) -> None:
        state = self._state
        acquire, pool = lease.acquire, state.routes.pools.get(lease.acquire.pool)
        if not acquire.tokenless and (refusal := self._own_limits(now).admit(acquire, now)):
            self._refuse_with(lease, refusal, now)
            return
        if pool and self._try(lease, pool, now):
            return
        if state.in_touch or (state.stream and not needs_pin(acquire)):
            state.outbox.append(acquire)
        elif pool and state.waiting_in[pool.name] > pool.max_waiting and self._is_overfull(acquire, pool):
            self._refuse(lease, RefusalReason.QUEUE_FULL, f"the queue of pool {pool.name!r} is full", now)

    def serve(self, now: float, *, only_one: bool = False) -> None:
        state = self._state
        full: set[tuple[object, ...]] = set()
        for lease in list(state.waiting.values()):
            acquire = lease.acquire
            lane = (
                acquire.pool,
                acquire.model,
                acquire.pin,
                acquire.replica,
                acquire.exclude,
                acquire.tokenless,
                acquire.to_fallback,
                acquire.tenant,
                acquire.is_retry,
                acquire.priority == BATCH_PRIORITY,
            )
            pool = state.routes.pools.get(acquire.pool)
            if not pool or lane in full:
                continue
            if not self._try(lease, pool, now):
                full.add(lane)
            elif only_one:
                return

    def avoid_unreachable(self, acquire: Acquire, now: float) -> None:
        state = self._state
        if pool := state.routes.pools.get(acquire.pool):
            acquire.exclude += state.unreachable.to_avoid(self._candidates(acquire, pool), now)

    def time_out_waiters(self, now: float) -> None:
        state = self._state
        for lease in list(state.waiting.values()):
            pool = state.routes.pools.get(lease.acquire.pool)
            if 0 < lease.acquire.max_wait_s <= lease.waited_s(now):
                self._refuse(lease, RefusalReason.OVERFLOW, "its wait has passed its limit", now)
            elif pool and lease.waited_s(now) >= pool.queue_timeout_s:
                cause = f"the queue timer of pool {pool.name!r} ran out after {pool.queue_timeout_s:g} s"
                self._refuse(lease, RefusalReason.QUEUE_TIMEOUT, cause, now)

    def _is_overfull(self, acquire: Acquire, pool: PoolRoute) -> bool:
        """Counts the class `batch` apart, as the broker does, so that it takes no place of the others'."""
        is_batch = acquire.priority == BATCH_PRIORITY
        waiters = [each.acquire for each in self._state.waiting.values() if each.acquire.pool == pool.name]
        return sum([(each.priority == BATCH_PRIORITY) == is_batch for each in waiters]) > pool.max_waiting

    def _try(self, lease: OwnLease, pool: PoolRoute, now: float) -> bool:
        """Starts or refuses a waiter if that needs no broker, and says whether it did."""
        state = self._state
        acquire = lease.acquire
        if acquire.tenant and not (acquire.tokenless or self._own_limits(now).has_room(acquire, now)):
            if not state.stream and (refusal := state.limits.over_budget(acquire, now)):
                self._refuse_with(lease, refusal, now)
            return acquire.lease not in state.waiting
        if acquire.to_fallback:
            if pool.fallback:
                self._start(lease, pool.fallback, now)
            elif not state.stream:
                self._refuse(lease, RefusalReason.NO_REPLICA, f"pool {pool.name!r} has no fallback", now)
            return acquire.lease not in state.waiting
        if needs_pin(acquire) or (acquire.priority == BATCH_PRIORITY and not acquire.tokenless):
            return False  # Only the broker knows where that answer is, or what others leave.
        if not acquire.tokenless and state.shares.by_replica is None:
            return False
        urls = self._candidates(acquire, pool)
        if not urls and not state.stream and (pool.when_down != "wait" or pool.fallback):
            cause = state.routes.facts(pool).models.why_withheld(acquire.model)
            self._refuse(
                lease, RefusalReason.NO_REPLICA, cause or f"no replica of pool {pool.name!r} is up", now
            )
            return True
        if state.routes.facts(pool).has_devices:  # Only the broker knows which of those are awake.
            urls = [url for url in urls if not state.routes.replicas[url].device]
        if not acquire.tokenless and state.routes.facts(pool).prefillers:  # Only the broker pairs replicas.
            urls = [url for url in urls if not state.routes.needs_prefiller(url)]
        if not acquire.tokenless:
            urls = state.shares.with_room(pool, urls)
        if not urls:
            return False
        home = state.history.home_of(acquire) if acquire.block_hashes else None
        self._start(lease, state.shares.choose(urls, home), now)
        return True

    def _start(self, lease: OwnLease, url: str, now: float) -> None:
        state = self._state
        state.start(lease, url, None, now)
        if state.limits.is_started and not lease.acquire.tokenless:
            state.limits.started(lease.acquire, now)
        if state.stream and not lease.acquire.tokenless:
            state.outbox.append(declaration(lease))

    def _own_limits(self, now: float) -> OwnLimits:
        state = self._state
        if not state.limits.is_started:
            state.limits.start([lease.acquire for lease in state.running.values()], state.usage.all(), now)
        return state.limits

    def _candidates(self, acquire: Acquire, pool: PoolRoute) -> list[str]:
        urls = self._state.routes.up(pool, acquire.model)
        return [url for url in urls if url not in acquire.exclude and acquire.replica in ("", url)]

    def _refuse(self, lease: OwnLease, reason: RefusalReason, cause: str, now: float) -> None:
        self._refuse_with(
            lease, Refusal(lease.acquire.lease, reason, f"{cause}, and the broker is away"), now
        )

    def _refuse_with(self, lease: OwnLease, refusal: Refusal, now: float) -> None:
        state = self._state
        acquire, number = lease.acquire, lease.acquire.lease
        state.stop_waiting(number)
        lease.refusal = refusal
        state.changed.append(lease)
        if state.stream:
            state.outbox.append(Release(number, error=refusal.message, is_untaken=True))
        else:
            names = acquire.request_id, acquire.pool, acquire.model, acquire.tenant
            state.rejected(Rejection(*names, error=lease.refusal.message, took_s=lease.waited_s(now)), now)
