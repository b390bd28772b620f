"""Shares, waits and cache hits, with real placement and the engine model."""

from itertools import chain
from statistics import fmean

import pytest

from capq.sim.contest import contest
from capq.sim.hardware import Hardware
from capq.sim.score import LatencyTarget, score
from capq.sim.synthetic import chats
from tests.tenants.simulated import RAMP_S, Simulation

SLOW = {"prefill_s": 4e-5, "attention_s": 1.3e-9}  # So that few users keep an engine busy.
FEW_SLOTS = [Hardware(max_seqs=4, **SLOW)] * 2
MANY_SLOTS = [Hardware(max_seqs=128, **SLOW)] * 2
LITTLE_MEMORY = [Hardware(kv_tokens=60_000, **SLOW)] * 2

# The fleet, each tenant's users, the run's seconds, and their requests.
BOTTLENECKS = {
    "slots": (FEW_SLOTS, 24, 70, {"prompt": 400, "output": 100}, {"prompt": 8000, "output": 100}),
    "prefill": (MANY_SLOTS, 50, 80, {"prompt": 3000, "output": 2}, {"prompt": 24_000, "output": 2}),
    "memory": (LITTLE_MEMORY, 50, 90, {"prompt": 3000, "output": 100}, {"prompt": 20_000, "output": 100}),
    "slots, with conversations": (
        FEW_SLOTS,
        24,
        90,
        {"prompt": 400, "output": 100, "turns": 4},
        {"prompt": 6000, "output": 100, "turns": 4},
    ),
}


@pytest.mark.parametrize("weights", [{"small": 1, "large": 3}, {"small": 3, "large": 1}], ids=str)
@pytest.mark.parametrize("bottleneck", BOTTLENECKS)
def test_work_follows_weight_whatever_the_size_of_prompts(bottleneck, weights):
    fleet, users, until_s, small, large = BOTTLENECKS[bottleneck]
    simulation = Simulation(fleet, **weights)

    requests = simulation.run(
        small=simulation.users(users, until_s=until_s, **small),
        large=simulation.users(users, until_s=until_s, **large),
    )

    work = simulation.work(requests, 20, until_s)
    assert work["small"] / work["large"] == pytest.approx(weights["small"] / weights["large"], rel=0.1)


@pytest.mark.parametrize("output", [20, 400], ids=["short answers", "long answers"])
def test_a_light_tenant_beside_a_flood_waits_for_about_one_slot(output):
    simulation, until_s = Simulation(FEW_SLOTS, flood=1, light=1), RAMP_S + output / 2

    requests = simulation.run(
        flood=simulation.users(80, prompt=400, output=output, until_s=until_s),
        light=simulation.users(1, prompt=400, output=output, until_s=until_s, pause_s=output / 100),
    )

    def slots_freed_during_wait(request):
        return sum(request.sent_at < each.done_at <= request.granted_at for each in requests["flood"])

    light, flood = ([r for r in requests[name] if r.sent_at > RAMP_S] for name in ("light", "flood"))
    freed = [slots_freed_during_wait(request) for request in light]
    assert len(freed) > 20
    assert fmean(freed) <= 1.5
    assert max(freed) <= 4
    assert fmean(map(slots_freed_during_wait, flood[:20])) > 50


def test_a_flood_of_prefill_stays_at_the_broker_where_a_light_tenant_can_pass_it():
    simulation = Simulation(MANY_SLOTS, flood=1, light=1)

    requests = simulation.run(
        flood=simulation.users(200, prompt=8000, output=10, until_s=50),
        light=simulation.users(1, prompt=400, output=10, until_s=50, pause_s=1),
    )

    light, flood = (
        fmean(each.first_token_at - each.sent_at for each in requests[name] if each.sent_at > 30)
        for name in ("light", "flood")
    )
    assert light < 1 < 30 < flood


def test_a_tenant_of_little_weight_gets_all_that_the_other_leaves_idle():
    def total_work(**idle_users):
        simulation = Simulation(FEW_SLOTS, busy=1, **dict.fromkeys(idle_users, 100))
        sizes = {"prompt": 400, "output": 100, "until_s": 30}
        others = {name: simulation.users(count, pause_s=2, **sizes) for name, count in idle_users.items()}
        return simulation.work(
            simulation.run(busy=simulation.users(24, **sizes), **others), RAMP_S, 30
        ).total()

    assert total_work(important=2) == pytest.approx(total_work(), rel=0.05)


def test_cache_hits_stay_close_to_those_without_tenants():
    """Over several seeds, since any change of order moves one run's hits by a few points either way."""
    fleet = [Hardware(kv_tokens=200_000)] * 3
    workloads = [chats(80, per_second=10, think_s=3, seed=seed) for seed in range(4)]

    def hits_with_tenants(users):
        shared = Simulation(fleet, a=1, b=1, c=2).run(a=users[0::3], b=users[1::3], c=users[2::3])
        return score(list(chain(*shared.values())), LatencyTarget()).cached

    alone = fmean(contest("capq", users, fleet).cached for users in workloads)
    assert fmean(map(hits_with_tenants, workloads)) > 0.95 * alone > 0.3
