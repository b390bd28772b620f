"""One run: a small random fleet under more load than it can take, a spell of faults, and then the audit."""

import functools
import itertools
import math
import struct
from dataclasses import dataclass

from capq.broker.core.placement.spare import CALM_S
from capq.config.pools import Health, PoolConfig
from capq.config.tenants import TenantConfig
from capq.protocol.enums import Outcome
from capq.protocol.messages import BATCH_PRIORITY, Acquire
from tests.simulation import devices, election, faults, store
from tests.simulation.bookkeeper import CAPPED, COST, TENANT, USAGE, Bookkeeper
from tests.simulation.broker_host import BrokerHost
from tests.simulation.checker import Checker, Violation
from tests.simulation.timeline import EXPIRY_S, MAX_DRIFT, TIMERS, Timeline
from tests.simulation.worker_host import Request, WorkerHost

LOAD_S = 3.0
PATIENCE_S = 30.0
MODES = ("share", "wait", "abort")
HEALTH = Health(rise=1, fall=2, eject_after=2, eject_for=0.1, slow_start=0.2)


@dataclass
class Replica:
    url: str
    capacity: int
    is_up: bool = True
    is_listed: bool = True
    is_learned: bool = False  # Its capacity is not configured. Its engine has one slot fewer, for the spare.
    role: str = "both"
    device: str = ""


class World:
    def __init__(self, seed):
        self.timeline = Timeline(seed)
        random = self.random = self.timeline.random
        self.checker = Checker(self.timeline)
        urls = ["http://a", "http://b", "http://c"][: random.choice((1, 1, 2, 3))]
        self.replicas = {url: Replica(url, random.choice((1, 1, 2, 3))) for url in urls}
        if seed % 5 == 4:
            self.replicas[urls[0]] = Replica(urls[0], random.choice((2, 3)), is_learned=True)
        self.splitting_engine = random.choice(("vllm", "sglang")) if seed % 5 == 2 else ""
        if self.splitting_engine:
            prefillers = ["http://p", "http://q"][: random.choice((1, 2))]
            for replica in self.replicas.values():
                replica.role = "decode"
            self.replicas |= {
                url: Replica(url, random.choice((1, 1, 2)), role="prefill") for url in prefillers
            }
            urls = prefillers + urls
        side = [url for url in urls if url == urls[-1] or self.replicas[url].role == "prefill"]
        self._members = {"main": urls} | ({"side": side} if random.random() < 0.2 else {})
        self.fallback = random.choice(("http://f", urls[-1])) if seed % 3 == 1 else None
        self.engines = {}  # by URL, where there are devices
        if has_devices(seed):
            self._share_devices()
        self.tenants = {TENANT: TenantConfig()} if self.fallback else {}
        has_store = (seed % 3 == 1 and seed % 9 != 1) or seed % 6 == 5
        self.usage_store = store.UsageStore(self.timeline) if has_store else None
        self.bookkeeper = Bookkeeper(self.timeline, random.randint(COST, 12 * COST) if has_store else 0)
        self.max_numbered = random.choice((None, None, 1, 3)) if has_store else None
        self.stand_ins = []
        if has_store:
            budget = {random.choice(("tokens", "spend")): self.bookkeeper.limit}
            self.tenants = {TENANT: TenantConfig(), CAPPED: TenantConfig(budget=budget)}
        self._placement = random.choice(("cache-aware", "least-loaded", "round-robin"))
        self._max_waiting = random.choice((2, 1000, 1000, 1000))
        self._modes = random.choice((MODES, MODES, ["share"], ["share"], ["wait"], ["abort"]))
        self._longest_s = random.choice(((0.1, 0.4), (0.1, 0.4, 2.5), (0.4, 2.5), (4,)))  # of requests
        self._max_waits_s = (0.0, 0.05, 0.3, 1.0) if seed % 7 < 2 else ()
        self._has_batch = has_batch(seed)
        self._numbers = itertools.count(1)
        self._settled_at = 0.0
        self.brokers = {}  # by seat

    def _share_devices(self):
        """Each pool stands for a model. It may have replicas on both devices, and one that has none."""
        random = self.random
        names = ["gpu0", "gpu0", *random.choices(("gpu0", "gpu0", "gpu1", ""), k=random.randint(0, 3))]
        urls = [f"http://{letter}" for letter in "abcde"[: len(names)]]
        self.replicas = {
            url: Replica(url, random.choice((1, 2, 3)), device=name)
            for url, name in zip(urls, names, strict=True)
        }
        kinds = random.choice((["vllm"], ["vllm"], ["sglang"], ["vllm", "sglang"]))
        self.engines = {u: devices.Engine(self, r, random.choice(kinds)) for u, r in self.replicas.items()}
        self._members = {"main": urls[:1], "side": urls[1:2]}
        for url in urls[2:]:
            for name in random.sample(("main", "side", "third"), random.choice((1, 1, 2))):
                self._members.setdefault(name, []).append(url)
        self.fallback = self.fallback and "http://f"

    def run(self):
        """Raises Violation, or whatever a state machine raises."""
        random, timeline = self.random, self.timeline
        timeline.note("capacities", self.capacities(), "pools", self._members)
        self._start_brokers()
        began_at = timeline.now
        for _ in range(random.choice((2, 2, 3, 4))):
            self.start_worker()
        for _ in range(random.randint(8, 24)):
            timeline.after(random.random() * LOAD_S, self._arrive)

        # Each run has only a few kinds of fault, so that they meet each other often.
        kinds = self._kinds_of_fault()
        kinds += [faults.resize_replica for replica in self.replicas.values() if replica.is_learned]
        if self.engines:
            kinds += random.sample(devices.FAULTS, random.randint(1, 4))
        if self.usage_store:
            kinds += random.sample(store.FAULTS, random.randint(0, 2))
        count = 0 if random.random() < (0.15 if self.usage_store else 0.05) else random.randint(2, 8)
        times = [random.uniform(0.3, LOAD_S) for _ in range(count)]
        for time in times:
            timeline.after(time, self._strike, random.choice(kinds))
        self.checker.expects_no_faults = not times
        timeline.run_until(began_at + LOAD_S)

        self._hurry()
        while timeline.now < self._settled_at:
            timeline.run_until(self._settled_at)
        self.checker.may_have_lost_usage |= bool(times and self.max_numbered)  # But never in the store.
        self._audit()
        if self.usage_store:
            self._audit_store(had_faults=bool(times))

    @property
    def workers(self):
        return list(self.checker.watches)

    @property
    def broker(self):
        return self.brokers[0]

    def replace_broker(self, _):
        self.brokers[0] = BrokerHost(self, f"broker{next(self._numbers)}", recover=True)

    def start_worker(self):
        WorkerHost(self, f"worker{next(self._numbers)}", self.random.choice(self._modes))

    def disturb_for(self, seconds):
        """Returns `seconds`. The audit waits that long, and then for any timer that may still lapse."""
        settled_at = self.timeline.now + seconds + TIMERS.timeout / (1 - MAX_DRIFT)
        self._settled_at = max(self._settled_at, settled_at)
        return seconds

    def any_replica(self):
        return self.random.choice(list(self.replicas.values()))

    def reload(self):
        for broker in self.brokers.values():
            broker.step(broker.reload)

    def capacities(self):
        return {url: replica.capacity for url, replica in self.replicas.items()}

    def pools(self):
        listed = {u: None if r.is_learned else r.capacity for u, r in self.replicas.items() if r.is_listed}
        return {
            name: _pool(
                tuple(
                    (r.url, listed[r.url], r.role, r.device)
                    for r in map(self.replicas.get, urls)
                    if r.url in listed
                ),
                self._placement,
                self._max_waiting,
                self.fallback,
            )
            for name, urls in self._members.items()
        }

    def _start_brokers(self):
        self.brokers[0] = BrokerHost(self, f"broker{next(self._numbers)}", recover=self.random.random() < 0.1)

    def _kinds_of_fault(self):
        return self.random.sample(faults.FAULTS, self.random.randint(1, 4))

    def _strike(self, fault):
        """Mostly at a worker that has something to lose."""
        self.disturb_for(0)
        if workers := self.workers:
            weights = [0.3 + len(self.checker.watches[worker].open) for worker in workers]
            fault(self, *self.random.choices(workers, weights))

    def _arrive(self):
        random = self.random
        if not self.workers:
            return
        acquire = Acquire(pool=random.choice(list(self._members)))
        if random.random() < 0.2:
            acquire.block_hashes, acquire.block_ends = _prompt(random.randrange(3), random.randint(1, 4))
            acquire.streaming = True
        acquire.splits = bool(self.splitting_engine) and random.random() < 0.9
        if self.fallback:
            acquire.tenant, acquire.to_fallback = TENANT, random.random() < 0.2
        if self.usage_store:
            acquire.tenant, acquire.key = random.choice((TENANT, CAPPED, CAPPED)), random.choice("kkkl")
            acquire.model, acquire.generates = random.choice("mmmn"), True
            acquire.max_tokens = random.choice((1, 1, 1, 100)) * USAGE.output_tokens
        if self._max_waits_s:
            acquire.max_wait_s, acquire.stays = random.choice(self._max_waits_s), random.random() < 0.2
            acquire.has_next_target, acquire.conversation = True, random.randrange(3)
        if self._has_batch and random.random() < 0.5:
            acquire.priority = BATCH_PRIORITY
            acquire.streaming &= random.random() < 0.5
            acquire.is_preemptible = not (acquire.streaming or acquire.splits)
        request = Request(acquire, random.random() * random.choice(self._longest_s))
        if random.random() < 0.1 and not self.checker.expects_no_faults:
            request.outcome = random.choice((Outcome.FAILED, Outcome.FAILED, Outcome.REFUSED))
        worker = random.choice(self.workers)
        worker.submit(request)
        if random.random() < 0.2:
            worker.later(random.random() * random.choice((0.03, 1)), worker.cancel, request)

    def _hurry(self):
        """A backlog of long requests would only add idle ticks."""
        for worker in self.workers:
            worker.stalls_before_sending_s = 0.0
            for request in worker.requests:
                request.takes_s = min(request.takes_s, 0.3)

    def _audit(self):
        """With the faults over, all is served, each replica fills to its capacity, and all is freed."""
        checker = self.checker
        self._until("not served", self._unserved, [])
        self._until(
            "out of touch", lambda: [str(w) for w, c in checker.watches.items() if not c.is_in_touch()], []
        )
        self.timeline.note("the audit begins")
        checker.expects_no_faults = True
        (self._audit_devices if self.engines else self._audit_slots)(self.random.choice(self.workers))

    def _audit_devices(self, worker):
        """Each replica can still get its turn, and one at most is left awake on each device."""
        sharing = [each for each in self.engines.values() if each.replica.device]

        def crowded(engines, is_awake):
            awake = [each for each in engines if is_awake(each)]
            return [str(each) for each in awake if any(other in awake for other in each.neighbours)]

        telling = [each for each in sharing if each.kind == "vllm"]  # Others are found out by the next swap.
        self._until("two stay awake", lambda: crowded(telling, lambda each: each.serves), [])
        for url, pool in {url: name for name, urls in self._members.items() for url in urls}.items():
            worker.submit(Request(Acquire(pool=pool, replica=url), 0.01))
        self._until("not served", self._unserved, [])
        self._until("two stay awake", lambda: crowded(sharing, lambda each: each.holds_memory), [])
        self._until("lost slot", self._counts, {})
        self._audit_usage()

    def _audit_slots(self, worker):
        checker, all_capacities = self.checker, self.capacities()
        capacities = {url: n for url, n in all_capacities.items() if self.replicas[url].role != "prefill"}
        for url in capacities:  # an ejected replica needs its trial
            worker.submit(Request(Acquire(pool="main", replica=url), 0.01))
        self._until("not served", self._unserved, [])

        if self._has_batch:
            self._audit_preemption(worker, capacities)
        count = sum(max(capacities[url], checker.capacity_of(url)) for url in capacities) + 1
        held = [Request(Acquire(pool="main"), math.inf) for _ in range(count)]
        beside = [Request(Acquire(pool="main", to_fallback=True), math.inf)] if self.fallback else []
        for request in beside + held:
            worker.submit(request)
        self._until("not learned", lambda: {url: checker.capacity_of(url) for url in capacities}, capacities)

        def unfilled():
            # A learned limit that rose for a while has left its replica with more than its part.
            while len(held) <= sum(max(checker.open_on(url), n) for url, n in capacities.items()):
                held.append(Request(Acquire(pool="main"), math.inf))
                worker.submit(held[-1])
            return [url for url in capacities if checker.open_on(url) < capacities[url]]

        self._until("lost slot", unfilled, [])
        for request in beside + held:
            worker.step(worker.cancel, request)
        self._until("lost slot", self._counts, {})
        self._audit_usage()
        # Leases that outlive their requests look like work, and so may have raised a learned capacity again.
        all_capacities |= {
            url: checker.capacity_of(url) for url in capacities if self.replicas[url].is_learned
        }
        if any(watch.holds_live_shares() for watch in checker.watches.values()):
            self._until(
                "lost share", lambda: {u: checker.shares_on(u) for u in all_capacities}, all_capacities
            )

    def _audit_preemption(self, worker, capacities):
        """Endless batch work fills an idle fleet, and another request still gets through."""
        acquire = Acquire(pool="main", priority=BATCH_PRIORITY, is_preemptible=True)
        flood = [Request(acquire, math.inf) for _ in range(sum(capacities.values()) + 2)]
        for request in flood:
            worker.submit(request)
        self._until("batch is blocked", lambda: all(map(self.checker.open_on, capacities)), True)
        worker.submit(other := Request(Acquire(pool="main"), 0.01))
        self._until("behind batch", lambda: other in worker.requests, False)
        for request in flood:
            worker.step(worker.cancel, request)

    def _audit_usage(self):
        """Nothing is counted twice, and usage is lost only with a broker or a worker that held it."""
        tenants = self.broker.core.views.fleet(self.broker.clock).tenants
        counted = sum(totals.output_tokens for each in tenants if each.name for totals in each.usage.values())
        used = self.checker.output_tokens
        if counted > used or (counted < used and not self.checker.may_have_lost_usage):
            raise Violation("wrong usage", f"{counted} tokens are counted, and {used} were used")

    def _audit_store(self, *, had_faults):
        def unstored():
            hosts = [each for each in self.workers + self.stand_ins if not each.session.usage.is_empty]
            hosts += [each for each in self.brokers.values() if each.core.views.unstored_requests()]
            return list(map(str, hosts))

        self._until("never stored", unstored, [])
        self._until("never read", lambda: self.broker.core.lacks_store, False)
        self.bookkeeper.audit(self.usage_store, self.broker.core._book.budgets, had_faults=had_faults)

    def _unserved(self):
        return [(str(worker), request.lease) for worker in self.workers for request in worker.requests]

    def _counts(self):
        fleet = self.broker.core.views.fleet(self.broker.clock)
        counts = {replica.url: replica.in_flight for replica in fleet.replicas}
        counts |= {pool.name: pool.waiting + pool.in_flight for pool in fleet.pools}
        counts |= {f"tenant {each.name}": each.waiting + each.in_flight for each in fleet.tenants}
        for worker, session in ((each, each.session) for each in self.workers):
            counts[str(worker)] = len(session.waiting) + len(session.running) + len(session.shares.in_use)
        return {name: count for name, count in counts.items() if count}

    def _until(self, rule, probe, wanted):
        # Batch work gets a device only once its holder has long had no other request.
        deadline = self.timeline.now + PATIENCE_S + (CALM_S if self._has_batch and self.engines else 0)
        while (seen := probe()) != wanted:
            if self.timeline.now > deadline:
                raise Violation(rule, f"long after the last fault, {seen} is not {wanted}")
            self.timeline.run_until(self.timeline.now + 0.1)


class ElectedWorld(World):
    """Two brokers and a store. The load begins as the first recovery window ends."""

    @property
    def broker(self):
        """One that would say it leads, if any would."""
        brokers = list(self.brokers.values())
        return self.random.choice(
            [each for each in brokers if each.alive and not each.core.is_standby] or brokers
        )

    def replace_broker(self, broker):
        self._start_candidate(broker.seat)

    def disturb_for(self, seconds):
        """A lease may still lapse after a fault is over."""
        super().disturb_for(seconds + election.LEASE_S)
        return seconds

    def _start_candidate(self, seat):
        self.brokers[seat] = election.Candidate(self, f"broker{next(self._numbers)}", seat)

    def _start_brokers(self):
        self.store = election.Store(self)
        self.checker.may_have_lost_usage = True
        for seat in (0, 1):
            self._start_candidate(seat)
        self.timeline.run_until(EXPIRY_S)

    def _kinds_of_fault(self):
        random = self.random
        own = random.sample(
            (*election.FAULTS, faults.stall_broker, faults.restart_broker), random.randint(1, 2)
        )
        return own + random.sample(faults.FAULTS, random.randint(0, 2))


def has_devices(seed):
    return seed % 5 == 3 or seed % 10 == 5


def has_batch(seed):
    return seed % 11 > 7


def world_of(seed):
    return ElectedWorld(seed) if seed % 4 == 3 else World(seed)


@functools.cache
def _pool(entries, placement, max_waiting, fallback):
    replicas = [dict(zip(("url", "capacity", "role", "device"), each, strict=True)) for each in entries]
    return PoolConfig(
        replicas=replicas, placement=placement, max_waiting=max_waiting, fallback=fallback, health=HEALTH
    )


def _prompt(conversation, blocks):
    numbers = range(1, blocks + 1)
    hashes = struct.pack(f"<{blocks}Q", *(conversation << 8 | number for number in numbers))
    return hashes, struct.pack(f"<{blocks}I", *(512 * number for number in numbers))
