"""The core tells `Placement` what happens to each request, and asks it where a waiter should go."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable
from typing import Final

from capq.broker.core.fleet.members import Pool, Replica, Replicas
from capq.broker.core.placement import fitted, pairs, plain, slow, spare
from capq.broker.core.placement.cache.counters import CacheTally
from capq.broker.core.placement.cache.match import Match
from capq.broker.core.placement.cache.nodes import NOT_RESIDENT
from capq.broker.core.placement.cache_aware import patience, residence
from capq.broker.core.placement.cache_aware.choose import LARGE_POOL, cache_aware
from capq.broker.core.placement.estimates import prefill_work
from capq.broker.core.placement.index import Index
from capq.broker.core.placement.plan import LOOK_AGAIN_S, Hold, HoldReason, Place, PlacementPlan, PoolState
from capq.broker.core.placement.rank import Rank
from capq.config.pools import PoolConfig
from capq.engines.engine import EngineLoad
from capq.protocol.messages import DECODE, Acquire, Release

# This is 100 tokens a second, as on a CPU. It stands until the speed is learned.
SLOWEST_WORK_S: Final = 1 / 400
STEP_TOLERANCE: Final = 3

Rule = Callable[[PlacementPlan, Replicas, Index, float], Place | Hold]
"""Decides for a waiter among its eligible replicas, of which at least one has room."""

RULES: dict[str, Rule] = {
    "cache-aware": cache_aware,
    "least-loaded": plain.least_loaded,
    "round-robin": plain.round_robin,
}


class Placement:
    """Owns all that is believed about engines' caches and loads, and all that pools have learned."""

    def __init__(self, memory_bytes: int) -> None:
        self.index = Index(memory_bytes)
        self._pools: dict[Pool, PoolState] = {}
        self._tallies: defaultdict[Replica, CacheTally] = defaultdict(CacheTally)
        self._no_pool = PoolState(Pool("", PoolConfig(placement="least-loaded")))

    # A request's life.

    def plan(self, acquire: Acquire, pool: Pool | None, arrived_at: float) -> PlacementPlan:
        """Starts the record of a request. `pool` is None if it was declared for one that does not exist."""
        return self._plan(self._state(pool) if pool else self._no_pool, acquire, arrived_at)

    def _plan(self, state: PoolState, acquire: Acquire, arrived_at: float) -> PlacementPlan:
        plan = PlacementPlan(state, acquire, arrived_at)
        if acquire.block_hashes and state.pool.settings.placement == "cache-aware":
            number = next(state.estimates.prompt_numbers)
            plan.tip = self.index.tree.acquire(acquire.block_hashes, acquire.block_ends, number)
            plan.size = plan.tip.end
        return plan

    def arrived(self, plan: PlacementPlan, now: float) -> float:
        """Notes a new waiter, and returns when it is due. The queue is in that order."""
        state, estimates = plan.state, plan.state.estimates
        if plan.is_batch:  # It says nothing of the conversations, and goes in the order that it came in.
            return plan.arrived_at
        plan.is_waiting, state.others_at = True, now
        state.waiting += 1
        if not (plan.tip and estimates.work_s):
            return plan.arrived_at
        match = Match(plan.tip, len(state.pool.replicas))
        found, entry = match.longest_found(), match.continued
        work = plan.least_work = estimates.work_of(found, plan.size)
        last_turn = entry if entry and match.is_return_to(entry) else None
        estimates.arrived(work, plan.size, last_turn, now)
        if last_turn:
            plan.repeated, plan.resident_since = match.longest, last_turn.resident_since
            pause_s = now - last_turn.used_at
            plan.pause_s = (pause_s + last_turn.pause_s) / 2 if last_turn.is_return else pause_s
        if entry:
            entry.awaited, plan.awaits = True, entry
            entry.owner.awaited += plan.size
        return plan.arrived_at + fitted.AGEING * work * estimates.work_s

    def prompt_tokens(self, acquire: Acquire, pool: Pool) -> float:
        """Estimates the length of one of a request's prompts."""
        return acquire.prompt_bytes / self._state(pool).estimates.bytes_per_token.value

    def slowest_byte_s(self, plan: PlacementPlan) -> float:
        """Gives a generous bound on the time that a byte of a request's prompt takes to prefill."""
        # Short prompts on a busy engine teach a speed that is far too low.
        return STEP_TOLERANCE * min(plan.state.estimates.work_s, SLOWEST_WORK_S) or SLOWEST_WORK_S

    def choose(self, plan: PlacementPlan, eligible: Replicas, now: float) -> Place | Hold:
        if plan.is_batch:
            return spare.choose(plan, eligible, self.index, now)
        if plan.state.pool.slow:
            eligible = slow.without_slow(plan.state.pool, eligible)
        return RULES[plan.state.pool.settings.placement](plan, eligible, self.index, now)

    def choose_pair(
        self, plan: PlacementPlan, decoders: Replicas, prefillers: Replicas, now: float
    ) -> Place | Hold:
        """Chooses a decode replica, and a prefill replica where that pays. Both are taken, or neither."""
        if plan.is_batch and not (decoders := spare.with_spare_slot(plan, decoders, self.index, now)):
            return Hold(HoldReason.BATCH, now + LOOK_AGAIN_S)
        if plan.state.pool.slow and not plan.is_batch:
            decoders = slow.without_slow(plan.state.pool, decoders)
        decoding = self._decoding(plan.state).estimates
        if not (choice := pairs.choose_decoder(plan, decoders, self.index, decoding)):
            return Hold(HoldReason.DECODE_MEMORY, now + LOOK_AGAIN_S)
        decoder, cached = choice
        if not pairs.splits(plan, decoder.replica, cached):
            plan.options = ()
            return Place(decoder.replica, decoder.number)
        if not plan.state.pool.has_room_among(prefillers):
            return Hold(HoldReason.PREFILL_SLOT, now + LOOK_AGAIN_S)
        prefill = self.choose(plan, prefillers, now)
        return prefill if isinstance(prefill, Hold) else Place(decoder.replica, decoder.number, prefill)

    def plan_decode(self, prefill: PlacementPlan) -> PlacementPlan:
        """Starts the record of a request's decode leg. Its prefill leg keeps the first."""
        plan = self._plan(self._decoding(prefill.state), prefill.acquire, prefill.arrived_at)
        plan.is_handed_over, plan.hold = True, prefill.hold
        return plan

    def handed_over(self, plan: PlacementPlan, took_s: float) -> None:
        if state := self._pools.get(plan.state.pool):  # Else its pool was removed.
            state.handover_s.add(max(0.0, took_s))

    def held(self, plan: PlacementPlan, hold: Hold) -> None:
        """Notes that the queue has kept a waiter back as `choose` said."""
        if hold.reason is not HoldReason.ALL_BUSY:  # That only prolongs the last hold.
            plan.hold = hold
        if hold.room:
            plan.state.pool.awaited_rooms.add(hold.room)
        if hold.awaits_rank and hold.rank:
            hold.rank.promised += plan.work

    def joined_line(self, plan: PlacementPlan) -> float:
        """Notes that a waiter has joined the line for a place in the caches. Returns when it is due there."""
        plan.join_line()
        work = prefill_work(plan.shared, plan.size)
        return plan.arrived_at + fitted.LINE_AGEING * work * plan.state.estimates.work_s

    def released(self, plan: PlacementPlan, now: float, *, client_left: bool) -> None:
        """Notes how a frontend has ended a request, whether that waited or ran."""
        if plan.is_outside:
            patience.learn(plan, residence.long_wait_s(plan.state), now, client_left=client_left)

    def woken(self, rank: Rank) -> None:
        """Notes that the waiters that were parked for a rank are back in the queue."""
        rank.promised = 0.0

    def left(self, plan: PlacementPlan) -> None:
        """Notes that a waiter left without a slot."""
        plan.stop_waiting()
        if plan.tip:
            self.index.tree.release(plan.tip)
            plan.tip = None

    def started(self, plan: PlacementPlan, place: Place, slots: int, now: float) -> None:
        """Notes that a request holds a slot: it was granted, or declared without having arrived."""
        index, estimates = self.index, plan.state.estimates
        plan.stop_waiting()
        if plan.is_outside:
            plan.state.line.placed(plan.size - plan.shared, plan.tenant, plan.weight)
        rank = plan.rank = index[place.replica][place.rank]
        plan.started_at, rank.last_chosen = now, next(index.choices)
        plan.slots = slots
        rank.running += slots
        rank.context += plan.size
        if plan.is_batch:
            rank.batch_context += plan.size
        else:
            rank.others += 1
        if plan.acquire.conversation and place.replica.role != DECODE and not plan.is_handed_over:
            index.set_home(plan.acquire.conversation, rank)
        if not plan.tip:
            return
        if not plan.options:
            plan.expect(Match(plan.tip, 0).found(rank.cache))
        if plan.is_handed_over:
            self._tallies.pop(place.replica, None)  # The engine counts what it is handed as a hit.
        elif not plan.decoding:
            self._prefill_sent(plan, rank, now)
        entry = plan.entry = index.start(plan.tip, rank, estimates, now)
        entry.priority = plan.acquire.priority
        if plan.repeated:
            entry.is_return, entry.pause_s = True, plan.pause_s
        entry.resident_since = now if plan.is_outside else min(now, plan.resident_since)
        if plan.is_batch:
            entry.resident_since = NOT_RESIDENT
            spare.prefill_sent(plan, rank, now)

    def _prefill_sent(self, plan: PlacementPlan, rank: Rank, now: float) -> None:
        is_backlog_sure = rank.is_backlog_sure
        plan.mark = rank.send(plan.work, plan.state.estimates.work_s, now, is_sure=_is_sure(plan))
        if plan.options:  # A declared request cannot be timed, since its start is not known.
            plan.work_to_first_token, plan.is_timed = rank.backlog, is_backlog_sure
        if tally := self._tallies.get(rank.replica):
            tally.sent(plan.size, plan.found, plan.cached)

    def first_token(self, plan: PlacementPlan, after_s: float | None, now: float) -> Rank:
        """Notes that a request's prefill is done, `after_s` from its grant. Returns its rank."""
        rank, plan.decoding = plan.rank, True
        assert rank
        rank.answered(plan.mark, now)
        self._eased(plan.state, rank)
        if after_s is not None and not plan.is_batch:
            plan.state.others_first_token_s.add(after_s)
        if plan.is_timed and after_s is not None:
            _learn_from_first_token(plan, rank, min(after_s, now - plan.started_at))
        return rank

    def ended(self, plan: PlacementPlan, release: Release, now: float) -> Rank:
        """Notes that a request has given its slot back. Returns its rank."""
        rank, entry, estimates = plan.rank, plan.entry, plan.state.estimates
        assert rank
        rank.running -= plan.slots
        rank.context -= plan.size
        if plan.is_batch:
            rank.batch_context -= plan.size
        else:
            rank.others -= 1
            rank.others_at = plan.state.others_at = now
        self._eased(plan.state, rank)
        if not entry:
            return rank
        plan.tip = plan.entry = None
        rank.cache.finish(entry, now)
        self.index.tree.release(entry.tip)
        if not plan.decoding:
            rank.reached(plan.mark, now)
        # The prefills that came after its own have held up its answer too.
        untimed_work = plan.work + rank.sent - plan.mark if plan.is_timed and not plan.decoding else 0.0
        estimates.ended(plan.size, untimed_work, release, now - plan.started_at)
        if estimates.reports_cached and release.prompt_tokens and plan.size and plan.options:
            cached = plan.size * release.cached_tokens / release.prompt_tokens
            estimates.hits.counted(plan.found.by_depth(), plan.cached, cached, plan.size, 1)
        return rank

    def recall(self, acquire: Acquire, replica: Replica, rank_number: int, now: float) -> None:
        """Notes that a prompt ran on a replica before this broker started."""
        index = self.index
        if rank_number >= len(index[replica]):
            return
        rank, plan = index[replica][rank_number], self.plan(acquire, replica.pools[0], now)
        if acquire.conversation:
            index.set_home(acquire.conversation, rank)
        if plan.tip:
            rank.cache.finish(index.start(plan.tip, rank, plan.state.estimates, now), now)
            index.tree.release(plan.tip)

    # The fleet.

    def regrouped(self, pool: Pool) -> None:
        state = self._state(pool)
        if pool.replicas.keys() != set(state.rotation):
            state.rotation = deque(pool.replicas)
        state.zones, state.eased, state.ranks = {}, {}, 0
        for replica in pool.replicas:
            if replica.zone:
                state.zones.setdefault(replica.zone, {})[replica] = None

    def pool_removed(self, pool: Pool) -> None:
        self._pools.pop(pool, None)

    def described(self, replica: Replica) -> None:
        for rank in self.index[replica]:
            rank.describe()
        for pool in replica.pools:
            self._state(pool).ranks = 0

    def load_read(self, replica: Replica, load: EngineLoad) -> None:
        """Checks the cache model against an engine's counters, where its answers do not count hits."""
        if replica.pools and not (estimates := self._state(replica.pools[0]).estimates).reports_cached:
            tally = self._tallies[replica]
            tally.read(load, len(replica.leases), estimates.hits, estimates.bytes_per_token.value)

    def forget(self, replica: Replica) -> list[Rank]:
        """Empties a replica's caches, and returns the ranks that it had. Requests may still be open on it."""
        self._tallies.pop(replica, None)
        return self.index.forget(replica)

    def tick(self) -> None:
        self.index.sweep()

    def pending_prefill(self, replica: Replica, pool: Pool, now: float) -> tuple[int, float]:
        """Estimates what a replica has left to prefill: in tokens, and in seconds once the speed is known."""
        estimates, work, seconds = self._pools.get(pool, self._no_pool).estimates, 0.0, 0.0
        for rank in self.index.ranks.get(replica, ()):
            ahead = rank.ahead(estimates.work_s, now) if estimates.work_s else rank.backlog
            work += ahead
            seconds = max(seconds, ahead * estimates.work_s * rank.slowness)  # Ranks work side by side.
        return round(work / estimates.bytes_per_token.value), seconds

    def line(self, pool: Pool) -> tuple[int, float]:
        """Counts the conversations that wait for a place, and gives the share of the caches they need."""
        state = self._pools.get(pool, self._no_pool)
        return len(state.line.arrivals), state.shortfall()

    def cache_accuracy(self, pool: Pool) -> float | None:
        return self._pools.get(pool, self._no_pool).estimates.hits.accuracy

    def _state(self, pool: Pool) -> PoolState:
        return self._pools.get(pool) or self._pools.setdefault(pool, PoolState(pool))

    def _decoding(self, state: PoolState) -> PoolState:
        state.decoding = state.decoding or PoolState(state.pool)
        return state.decoding

    def _eased(self, state: PoolState, rank: Rank) -> None:
        if state.waiting and len(state.pool.replicas) > LARGE_POOL and len(state.pool.free) > plain.SAMPLE:
            state.eased[rank.replica] = None


def _learn_from_first_token(plan: PlacementPlan, rank: Rank, after_s: float) -> None:
    """Learns what the request's match was worth, and the speed if its work is not in doubt."""
    estimates, found = plan.state.estimates, plan.found
    is_sure = _is_sure(plan)
    if estimates.first_token.slope and found.in_kv + found.below:
        known_work = plan.work_to_first_token - plan.work + prefill_work(found.in_kv + found.below, plan.size)
        is_miss = estimates.timed_match(found, known_work, after_s / rank.slowness)
        is_sure &= bool(found.below) or not is_miss
    if is_sure:
        estimates.timed(plan.work_to_first_token, after_s)
        rank.timed(plan.work_to_first_token, after_s, estimates.first_token.slope)


def _is_sure(plan: PlacementPlan) -> bool:
    """Says whether a request's work is known well enough to learn the speed from."""
    return not (plan.found.below and plan.state.estimates.hits.rates[plan.found.depth])
