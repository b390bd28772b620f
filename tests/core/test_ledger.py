"""The ledger against a naive model: a dict of what each session holds, kept from the messages alone."""

from collections import Counter

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from capq.broker.core import Link
from capq.protocol.enums import Outcome
from capq.protocol.messages import Goodbye, Grant, Refusal
from testbed.core.stage import MARGIN, POOL, A, B, BrokerStage, T, acquire, running

WAITING = None

urls = st.sampled_from([A, B])
names = st.sampled_from(["ann", "bob"])
leases = st.integers(1, 4)
capacities = st.fixed_dictionaries({A: st.integers(1, 3), B: st.integers(1, 2)})


class Ledger(RuleBasedStateMachine):
    @initialize(capacities=capacities)
    def start(self, capacities):
        self.capacities = capacities
        self.broker = BrokerStage(capacities)
        self.generations = Counter()
        self.peers = {}
        self.unary_links = {}
        self.model = {}  # (session, lease): URL, or WAITING
        for name in ("ann", "bob"):
            self.hello(name, {})

    def forget(self, name):
        self.model = {key: url for key, url in self.model.items() if key[0] != name}

    def is_connected(self, name):
        return not self.peers[name].link.closed

    @rule(name=names, declared=st.dictionaries(leases, urls | st.just(WAITING), max_size=3))
    def hello(self, name, declared):
        self.generations[name] += 1
        self.peers[name] = self.broker.hello(
            name,
            self.generations[name],
            running=tuple(running(lease, url) for lease, url in declared.items() if url),
            waiting=tuple(acquire(lease) for lease, url in declared.items() if not url),
        )
        self.forget(name)
        self.model |= {(name, lease): url for lease, url in declared.items()}

    @rule(name=names)
    def stale_hello(self, name):
        if name in self.broker.core._sessions.streaming:
            self.broker.hello(name, self.generations[name], running=(running(9),))

    @rule(name=names, asked=st.sets(leases, min_size=1))
    def ask(self, name, asked):
        self.peers[name].asks(*asked)
        if self.is_connected(name):
            self.model = {(name, lease): WAITING for lease in asked} | self.model

    @rule(name=names, lease=leases, url=urls)
    def declare(self, name, lease, url):
        self.peers[name].says(running(lease, url))
        if self.is_connected(name):
            self.model[name, lease] = url

    @rule(name=names, lease=leases, outcome=st.sampled_from([Outcome.SERVED, Outcome.UNSPECIFIED]))
    def release(self, name, lease, outcome):
        self.peers[name].releases(lease, outcome)
        if self.is_connected(name):
            self.model.pop((name, lease), None)

    @rule(name=names)
    def break_stream(self, name):
        self.peers[name].breaks()
        self.model = {key: url for key, url in self.model.items() if url or key[0] != name}

    @rule(name=names)
    def goodbye(self, name):
        if self.is_connected(name):
            self.forget(name)
        self.peers[name].says(Goodbye())

    @precondition(lambda self: not all(map(self.is_connected, self.peers)))
    @rule()
    def let_the_absent_expire(self):
        self.broker.wait(T + MARGIN + 0.1)
        for name in self.peers:
            if not self.is_connected(name):
                self.forget(name)

    @rule(capacities=capacities)
    def resize(self, capacities):
        self.capacities = capacities
        self.broker.configure(capacities)

    @rule(name=st.sampled_from(["unary 1", "unary 2"]))
    def open_or_close_a_unary_lease(self, name):
        core, now = self.broker.core, self.broker.now
        if self.unary_links.pop(name, None):
            assert core.close_lease(name, Outcome.SERVED, now)
            assert not core.close_lease(name, Outcome.SERVED, now)
            self.forget(name)
        else:
            self.unary_links[name] = Link()
            core.open_lease(self.unary_links[name], name, acquire(), now)
            self.model[name, 0] = WAITING
        self.broker.flush()

    @invariant()
    def agrees_with_the_model(self):
        for name, link in ({name: peer.link for name, peer in self.peers.items()} | self.unary_links).items():
            messages = self.broker.inboxes[link].copy()
            self.broker.inboxes[link].clear()
            assert not any(isinstance(message, Refusal) for message in messages)
            for grant in (message for message in messages if isinstance(message, Grant)):
                assert self.model[name, grant.lease] is WAITING
                self.model[name, grant.lease] = grant.replica
                assert Counter(self.model.values())[grant.replica] <= self.capacities[grant.replica]

        fleet = self.broker.core._fleet
        pool = fleet.pools[POOL]
        queue = self.broker.core._waiting.queues.get(pool)
        ledger = [(lease, url) for url, replica in fleet.replicas.items() for lease in replica.leases]
        assert {lease for lease, _ in ledger} == pool.leases
        ledger += [(lease, WAITING) for lease in (queue.waiting if queue else ())]
        assert Counter(((lease.session.id, lease.acquire.lease), url) for lease, url in ledger) == Counter(
            self.model.items()
        )

        counts = Counter(self.model.values())
        has_room = any(counts[url] < capacity for url, capacity in self.capacities.items())
        assert not (counts[WAITING] and has_room), "a slot lies idle while a request waits"


TestLedger = Ledger.TestCase
TestLedger.settings = settings(
    max_examples=40,
    stateful_step_count=30,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
