"""When requests wait at the broker although a slot is free, and when they must not."""

import random

import pytest

from capq.broker.core import Probe
from capq.broker.core.placement.cache_aware import costs
from capq.engines.engine import EngineFacts
from capq.protocol.enums import Outcome
from capq.protocol.messages import FirstToken, Release
from testbed.core.rig import Rig

LONG = ("long", 100_000)  # 1.4 s of prefill


def test_the_cheapest_prompt_goes_first_once_the_engine_is_free():
    rig = Rig([8]).learn()
    first, dear, cheap = rig.acquire(LONG), rig.acquire(("dear", 60_000)), rig.acquire(("cheap", 20_000))
    assert rig.open_counts() == [1]
    assert "busy with other prompts" in rig.explain(dear).why_waited
    rig.wait(1.2)
    rig.says(FirstToken(first, 1.2))
    assert (rig.where(cheap), rig.where(dear)) == (0, None)


def test_a_dear_prompt_is_not_starved_by_cheap_ones():
    rig = Rig([1]).learn()
    rig.on_grant = lambda lease: rig.later(0.1, Release(lease))
    rig.acquire(("ahead", 100))
    dear = rig.acquire(LONG)
    for number in range(200):
        rig.acquire((number, 100))
        rig.wait(0.09)
    assert rig.where(dear) == 0


def test_nothing_is_held_before_anything_is_learned():
    rig = Rig([500])
    for number in range(300):
        rig.acquire((number, 50_000))
    assert rig.open_counts() == [300]


def test_nothing_is_held_for_replicas_that_answer_after_a_fixed_delay():
    rng = random.Random(0)
    rig = Rig([500]).learn(lambda size: rng.gauss(0.5, 0.002))
    for number in range(300):
        rig.acquire((number, 5000))
    assert rig.open_counts() == [300]


@pytest.mark.parametrize(("capacities", "count", "expected"), [([4, 4], 120, [4, 4]), ([500], 300, [300])])
def test_replicas_that_stop_sending_first_tokens_still_fill(capacities, count, expected):
    rig = Rig(capacities).learn()
    for number in range(count):
        rig.acquire((number, 200))
    rig.wait(1)
    assert rig.open_counts() == expected


def test_a_full_queue_holds_nobody():
    rig = Rig([8], max_waiting=1).learn()
    for number in range(9):
        rig.acquire(LONG, (number, 30_000))
    assert (rig.open_counts(), rig.pool.refusals) == ([8], 0)


def test_a_request_waits_for_the_slot_that_has_its_cache_but_not_for_long():
    rig = Rig([1, 1]).learn()
    home = rig.serve(LONG)
    blocker = rig.acquire(("other", 100), replica=rig.urls[home])
    second = rig.acquire(LONG, ("more", 100))
    assert "no free slot" in rig.explain(second).why_waited
    rig.release(blocker)
    assert rig.where(second) == home
    third = rig.acquire(LONG, ("else", 200))
    rig.wait(6)
    assert rig.where(third) == 1 - home


def test_a_request_does_not_wait_for_a_replica_that_went_down():
    rig = Rig([1, 1]).learn()
    home = rig.where(rig.acquire(LONG))
    second = rig.acquire(LONG, ("more", 100))
    for _ in range(3):
        rig.core.probed(rig.urls[home], Probe.FAILED, "", rig.now)
    rig.says()
    assert rig.where(second) == 1 - home


def test_a_request_waits_for_kv_memory():
    rig = Rig([8], facts=EngineFacts(kv_tokens=40_000)).learn()
    first = rig.acquire(LONG)
    rig.wait(1.4)
    rig.says(FirstToken(first, 1.4))
    second, small = rig.acquire(("as long", 100_000)), rig.acquire(("small", 1000))
    assert "KV memory" in rig.explain(second).why_waited
    assert rig.where(small) == 0
    rig.release(first)
    assert rig.where(second) == 0


@pytest.mark.plain
def test_many_that_wait_for_one_engine_each_do_not_block_the_rest(monkeypatch):
    rig = Rig([8] * 100).learn()
    for chat in range(50):
        rig.acquire((chat, 100_000))
    waiters = [rig.acquire((chat, 100_000), ("more", 100)) for chat in range(50)]
    assert all(rig.where(lease) is None for lease in waiters)
    costed, options = [], costs.options
    monkeypatch.setattr(costs, "options", lambda *args: costed.append(args) or options(*args))
    assert rig.where(rig.acquire(("new", 50_000))) is not None
    assert len(costed) == 1
    rig.wait(2)
    assert not rig.pool.waiting


@pytest.mark.parametrize("with_prompts", [True, False])
def test_plain_services_keep_their_slots_busy(with_prompts):
    rng, rig = random.Random(0), Rig([4] * 4)

    def serve(lease):
        seconds = rng.expovariate(20)
        rig.later(seconds, FirstToken(lease, seconds), Release(lease, Outcome.SERVED))

    rig.on_grant, busy = serve, 0
    for _ in range(1000):
        while rig.pool.in_flight + rig.pool.waiting < 16:
            rig.acquire(*[(rng.random(), rng.randint(100, 50_000))] * with_prompts)
        busy += rig.pool.in_flight
        rig.wait(0.005)
    assert busy / 16_000 > 0.99
