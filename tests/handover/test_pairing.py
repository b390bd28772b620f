"""The broker's choice of two replicas, in virtual time."""

import struct

from capq.broker.observe.autoscaling import SAMPLES
from capq.broker.observe.metrics import metrics_text
from capq.broker.observe.observer import Observer
from capq.config.pools import PoolConfig
from capq.engines.engine import EngineFacts
from capq.protocol.enums import Outcome
from capq.protocol.messages import FirstToken, Grant, Release
from testbed.core.stage import POOL, A, B, BrokerStage

PREFILL_S_PER_BYTE, HANDOVER_S, BLOCK = 2e-5, 0.05, 512


class Stage(BrokerStage):
    """A prefills, and B decodes."""

    def __init__(self, engine="vllm", prefill_slots=2, decode_slots=8):
        super().__init__({A: prefill_slots, B: decode_slots})
        sides = [(A, prefill_slots, "prefill"), (B, decode_slots, "decode")]
        replicas = [{"url": url, "capacity": slots, "role": role} for url, slots, role in sides]
        self.core.configure({POOL: PoolConfig(replicas=replicas)}, self.now)
        for url in (A, B):
            self.core.described(url, EngineFacts(engine, kv_tokens=10**6), self.now)
        self.peer, self._lease = self.hello("worker"), 0

    def ask(self, blocks, conversation=None, splits=True):
        """Gives the grant, if there is one at once."""
        self._lease += 2
        numbers = range(1, blocks + 1)
        hashes = struct.pack(f"<{blocks}Q", *((conversation or self._lease) << 16 | each for each in numbers))
        ends = struct.pack(f"<{blocks}I", *(BLOCK * each for each in numbers))
        self.peer.asks(self._lease, block_hashes=hashes, block_ends=ends, splits=splits, streaming=True)
        return next(iter(self.peer.hears(Grant)), None)

    def serve(self, blocks, conversation=None):
        grant, prefill_s = self.ask(blocks, conversation), blocks * BLOCK * PREFILL_S_PER_BYTE
        self.wait(prefill_s + 0.2)
        if grant.prefill_replica:
            self.peer.says(FirstToken(grant.lease + 1, prefill_s), Release(grant.lease + 1, Outcome.SERVED))
        self.peer.says(FirstToken(grant.lease, prefill_s + HANDOVER_S), Release(grant.lease, Outcome.SERVED))
        return grant

    def learn(self):
        for number in range(30):
            self.serve(20 + 10 * (number % 5))
        self.serve(100, conversation=999)


def test_a_short_or_cached_prompt_skips_its_prefill_once_the_costs_are_known():
    stage = Stage()
    assert stage.serve(1).prefill_replica == A
    stage.learn()

    grants = [stage.ask(1), stage.ask(101, conversation=999), stage.ask(101)]

    assert [(each.prefill_replica, each.replica) for each in grants] == [("", B), ("", B), (A, B)]


def test_nothing_is_skipped_where_a_decode_replica_cannot_prefill():
    stage = Stage("sglang")
    stage.learn()

    assert stage.ask(1).prefill_replica == A


def test_a_waiter_takes_both_slots_or_neither():
    stage = Stage(prefill_slots=1)
    first = stage.ask(9)

    assert stage.ask(9) is None
    assert (stage.in_flight(A), stage.in_flight(B)) == (1, 1)
    stage.peer.releases(first.lease + 1)
    assert (stage.in_flight(A), stage.in_flight(B)) == (1, 2)


def test_a_frontend_that_knows_no_roles_gets_only_decode_replicas():
    stage = Stage()

    grants = [stage.ask(9, splits=False) for _ in range(8)]

    assert {(each.prefill_replica, each.replica) for each in grants} == {("", B)}


def wanted(stage, requests):
    for _ in range(requests):
        stage.ask(9)
    observer = Observer(stage.core, lambda: stage.now)
    for _ in range(SAMPLES):
        observer.sample_demand(observer.fleet())
    by_role = observer.wanted_by_role(stage.pool())
    assert observer.wanted_replicas(stage.pool()) == sum(by_role.values())
    assert b'capq_role_wanted_replicas{pool="main",role="prefill"}' in b"".join(metrics_text(observer))
    return by_role


def test_waiters_count_for_the_role_that_they_wait_for():
    assert wanted(Stage(prefill_slots=2, decode_slots=8), 8) == {"prefill": 5, "decode": 1}
    assert wanted(Stage(prefill_slots=8, decode_slots=2), 8) == {"prefill": 1, "decode": 5}
