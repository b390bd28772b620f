"""The class `batch`: it gets what others leave, and gives its slots back when they need them."""

import math
import struct

import pytest

from capq.broker.core.placement.cache.model import DEPTHS
from capq.broker.core.placement.spare import CALM_S
from capq.broker.core.preemption import ANSWER_S
from capq.config.pools import PoolConfig
from capq.engines.engine import EngineFacts
from capq.protocol.enums import Outcome, RefusalReason
from capq.protocol.messages import BATCH_PRIORITY, Acquire, FirstToken, Preemption, Running
from testbed.core.device_stage import SWAP_S, DeviceStage
from testbed.core.stage import A, B, SessionStage, acquire, pools
from testbed.core.tenant_stage import TenantStage

BLOCK_BYTES = 4000
BLOCK_S = 0.01  # of prefill
PREEMPTIBLE = {"priority": BATCH_PRIORITY, "is_preemptible": True}


class Stage(TenantStage):
    def __init__(self, slots=1, tenant=None, capacities=None, **settings):
        self.preempted = []
        self._tenant = "team" if tenant else ""
        super().__init__({"team": tenant} if tenant else {}, capacities or {A: slots}, **settings)

    def other(self, priority="normal", **fields):
        return self.ask(self._tenant, priority, **fields)

    def batch(self, count=1, *, is_preemptible=True, **fields):
        leases = []
        for _ in range(count):
            leases.append(self.other("batch", is_preemptible=is_preemptible, **fields))
            self.wait(0.01)
        return leases

    def give_back(self, lease):
        self.end(lease, Outcome.UNSPECIFIED, continues=True)

    def listen(self):
        self.preempted += [each.lease for each in self.peer.hears(Preemption)]
        super().listen()


def prompt(conversation, blocks):
    numbers = range(1, blocks + 1)
    return {
        "block_hashes": struct.pack(f"<{blocks}Q", *(conversation << 16 | each for each in numbers)),
        "block_ends": struct.pack(f"<{blocks}I", *(BLOCK_BYTES * each for each in numbers)),
        "generates": True,
    }


def chat(stage, conversation, blocks, new_blocks=None):
    lease = stage.other(**prompt(conversation, blocks), streaming=True)
    stage.wait(took_s := (new_blocks or blocks) * BLOCK_S)
    stage.peer.says(FirstToken(lease, took_s))
    stage.end(lease)


def engines(kv_tokens, capacities=None):
    """Gives idle engines whose prefill has been timed."""
    stage = Stage(capacities=capacities or {A: 16})
    for url in capacities or [A]:
        stage.core.described(url, EngineFacts(engine="vllm", kv_tokens=kv_tokens), stage.now)
    for number in range(40):
        chat(stage, 1000 + number, 1 + number % 4)
    return stage


# Its place in the queue.


def test_it_never_ages_upwards():
    stage = Stage(priority_ageing=1)
    stage.other()
    stage.batch()
    stage.wait(30)
    others = [stage.other("low") for _ in range(4)]

    assert stage.serve(4) == others


def test_a_flood_takes_no_place_in_the_queue():
    stage = Stage(max_waiting=2)
    stage.other()
    stage.batch(10)
    others = [stage.other(), stage.other()]

    assert stage.serve(2) == others


def test_a_flood_takes_no_place_in_the_queue_of_a_worker_that_is_alone():
    stage = SessionStage(shares={A: 1})
    stage.stream_breaks()
    flood = [stage.asks(**PREEMPTIBLE) for _ in range(10)]
    others = [stage.asks() for _ in range(4)]

    assert not any(each.replica for each in flood)
    assert others[0].replica and not any(each.refusal for each in others)


# Preemption.


def test_each_waiter_preempts_one_and_the_youngest_goes_first():
    stage = Stage(slots=4)
    running = stage.batch(6)[:4]
    others = [stage.other(), stage.other("low")]
    stage.wait(ANSWER_S / 2)
    assert stage.preempted == [running[3], running[2]]

    for lease in stage.preempted:
        stage.give_back(lease)
    stage.wait(5)

    assert stage.running == running[:2] + others
    assert len(stage.preempted) == 2


def test_another_goes_if_the_first_keeps_its_slot():
    stage = Stage(slots=2)
    running = stage.batch(2)
    stage.other()
    stage.wait(ANSWER_S + 0.2)

    assert stage.preempted == running[::-1]


@pytest.mark.parametrize(("calm_s", "streams"), [(0, 6), (CALM_S + 1, 7)])
def test_streams_are_never_preempted_and_leave_slots_free(calm_s, streams):
    stage = Stage(slots=8)
    stage.end(stage.other())
    stage.wait(calm_s)
    stage.batch(10, is_preemptible=False)
    assert len(stage.running) == streams

    others = [stage.other() for _ in range(3)]
    stage.wait(5)

    assert others[0] in stage.running and not stage.preempted


def test_without_a_queue_another_request_preempts_and_is_not_refused():
    stage = Stage(max_waiting=0)
    (running,) = stage.batch()
    first, second = stage.other(), stage.other()
    (again,) = stage.batch(is_retry=True)
    stage.give_back(running)

    assert list(stage.refused) == [second]
    assert stage.running == [first]
    assert stage.serve(1) == [again]


@pytest.mark.parametrize("gives_back", [True, False])
def test_batch_work_makes_no_request_overflow_unless_it_stays(gives_back):
    stage = Stage()
    stage.other()
    stage.wait(10)
    stage.serve(1)
    (running,) = stage.batch()
    lease = stage.other(max_wait_s=1e-6, has_next_target=True)
    stage.wait(0.11)
    if gives_back:
        stage.give_back(running)
    stage.wait(0.3)

    assert lease in stage.running if gives_back else stage.refused[lease].reason is RefusalReason.OVERFLOW


def test_a_request_that_waits_for_its_own_replica_preempts_nothing_elsewhere():
    stage = engines(1_000_000, {A: 1, B: 1})
    chat(stage, 1, 200)
    stage.other(**prompt(1, 201), streaming=True)
    waiter = stage.other(**prompt(1, 202), streaming=True)
    (elsewhere,) = stage.batch()
    stage.wait(0.2)

    assert waiter not in stage.running and elsewhere in stage.running
    assert not stage.preempted


def test_a_long_prefill_is_preempted_only_for_a_prompt_that_would_wait_behind_it():
    stage = engines(1_000_000)
    stage.batch(**prompt(1, 100))
    stage.other()
    assert len(stage.running) == 2 and not stage.preempted

    lease = stage.other(**prompt(2, 1))
    stage.give_back(*stage.preempted)
    assert lease in stage.running


def test_declared_leases_are_preempted_also_for_another_pool():
    stage = Stage()
    side = PoolConfig(replicas=[{"url": A, "capacity": 1}], route_prefix="/side")
    stage.core.configure(pools({A: 1}) | {"side": side}, stage.now)
    earlier = stage.hello("earlier", running=(Running(Acquire(7, "side", **PREEMPTIBLE), A),))
    stage.other()

    assert earlier.hears(Preemption) == [Preemption(7)]


def test_a_preemption_that_was_lost_with_its_stream_is_sent_again():
    stage, declared = Stage(), (Running(acquire(7, **PREEMPTIBLE), A),)
    first = stage.hello("earlier", running=declared)
    stage.other()
    first.breaks()
    second = stage.hello("earlier", 2, running=declared)
    stage.wait(0.2)

    assert second.hears(Preemption) == [Preemption(7)]


def test_a_replica_that_another_pool_uses_is_not_calm():
    stage = Stage(slots=8)
    side = PoolConfig(replicas=[{"url": A, "capacity": 8}], route_prefix="/side")
    stage.core.configure(pools({A: 8}) | {"side": side}, stage.now)
    stage.hello("other").says(Acquire(1, "side"))
    stage.batch(10)

    assert stage.in_flight() == 7


def test_split_requests_leave_decode_slots_free():
    stage = Stage(capacities={A: 4, B: 16})
    replicas = [{"url": A, "capacity": 4, "role": "decode"}, {"url": B, "capacity": 16, "role": "prefill"}]
    stage.core.configure({"main": PoolConfig(replicas=replicas)}, stage.now)
    for url in (A, B):
        stage.core.described(url, EngineFacts("sglang"), stage.now)
    stage.batch(6, is_preemptible=False, splits=True)

    assert len(stage.running) == 3
    assert stage.other(splits=True) in stage.running


# KV memory.


def test_it_holds_little_memory_beside_others_and_more_after_a_calm():
    stage = engines(100_000)
    for conversation in range(12):
        stage.batch(**prompt(conversation, 8))
    stage.wait(CALM_S / 2)
    assert len(stage.running) == 2

    stage.wait(CALM_S / 2 + 3)
    assert len(stage.running) == 12


def test_it_evicts_no_conversation_that_will_return_and_goes_on_once_they_have_stopped():
    stage = engines(100_000)
    for turn in range(12):
        for conversation in range(4):
            chat(stage, conversation, 13 + turn, 1 if turn else None)
            stage.wait(1)
    (state,) = stage.core._placement._pools.values()
    state.estimates.hits.rates[1:] = [0.0] * (
        DEPTHS - 1
    )  # It has learned that nothing is kept in host memory.
    stage.batch(**prompt(99, 40))
    assert not stage.running

    stage.wait(CALM_S)
    assert stage.running


# Its tenant's limits.


@pytest.mark.parametrize("limit", [{"max_concurrent": 10}, {"requests_per_minute": 1, "request_burst": 10}])
def test_it_leaves_half_of_its_tenants_limits(limit):
    stage = Stage(slots=100, tenant=limit)

    assert stage.admitted(20, "team", priority="batch") == 5
    assert stage.admitted(20, "team") == 5


def test_a_request_gets_the_budget_that_batch_work_has_reserved():
    stage, costly = (
        Stage(slots=8, tenant={"budget": {"tokens": 1000}}),
        {"generates": True, "max_tokens": 2000},
    )
    running, *_ = stage.batch(4, **costly)
    lease = stage.other(**costly)
    assert stage.preempted == stage.running == [running]

    stage.give_back(running)
    assert stage.running == [lease]


# Devices.


def test_it_gets_a_device_only_once_others_have_long_left_it():
    stage = DeviceStage(gpu0="ab")
    stage.flood("a", 1, pause_s=5)
    call = stage.ask("b", priority="batch")
    stage.wait(CALM_S)
    assert not stage.changes()

    stage.stop("a")
    stage.wait(CALM_S + 3 * SWAP_S)
    assert call.ended_at < math.inf


def test_it_is_preempted_for_a_swap():
    stage = DeviceStage(gpu0="ab")
    peer = stage.connect("runner")
    stage.send(peer, Acquire(1, "p", model="a", **PREEMPTIBLE))
    stage.ask("b")

    assert Preemption(1) in stage.inboxes[peer]
