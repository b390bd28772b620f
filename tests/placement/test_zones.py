"""A frontend's own zone is preferred where that costs little."""

import pytest

from capq.broker.core.placement import zones
from testbed.core.rig import Rig

RULES = ["cache-aware", "least-loaded"]
DOCUMENT = ("document", 20_000)


def far_far_near(capacity=16, **settings):
    return Rig([capacity] * 3, zones=["far", "", "near"], own_zone="near", **settings)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("with_prompts", [True, False])
def test_light_traffic_stays_in_the_zone_and_explain_says_why(rule, with_prompts):
    rig = far_far_near(placement=rule)
    leases = [rig.acquire(*[(number, 300)] * with_prompts) for number in range(4)]
    assert rig.open_counts() == [0, 0, 4]
    assert "zone, near," in rig.explain(leases[-1]).why_there


@pytest.mark.parametrize("rule", RULES)
def test_the_zone_leads_by_a_quarter_of_its_capacity_and_no_slot_is_left_unused(rule):
    rig = far_far_near(placement=rule)
    for number in range(48):
        assert rig.where(rig.acquire((number, 50))) is not None
        *far, near = rig.open_counts()
        assert near <= min(far) + 5


@pytest.mark.parametrize("rule", RULES)
def test_a_small_zone_is_found_in_a_large_pool_and_used_evenly(rule):
    rig = Rig([8] * 200, zones=["far"] * 190 + ["near"] * 10, own_zone="near", placement=rule)
    near = rig.spread(rig.serve((number, 300)) for number in range(100))[190:]
    assert sum(near) == 100 and max(near) <= 12


def test_a_large_cache_hit_elsewhere_is_not_given_up_but_a_tiny_one_is():
    rig = far_far_near()
    rig.serve(DOCUMENT, replica=rig.urls[0])
    rig.serve(("greeting", 100), replica=rig.urls[0])
    lease = rig.acquire(DOCUMENT, ("question", 100))
    assert rig.where(lease) == 0
    assert "zone" not in rig.explain(lease).why_there
    assert rig.serve(("greeting", 100), ("question", 100)) == 2


def test_a_request_does_not_wait_behind_a_long_prefill_in_its_zone():
    rig = far_far_near().learn()
    assert rig.where(rig.acquire(DOCUMENT)) == 2
    assert rig.where(rig.acquire(("question", 100))) in (0, 1)


@pytest.mark.parametrize("with_prompts", [True, False])
def test_a_session_id_counts_for_more_than_the_zone(with_prompts):
    rig = far_far_near()
    rig.serve(conversation=7, replica=rig.urls[0])
    assert rig.serve(*[("new text", 100)] * with_prompts, conversation=7) == 0


def test_round_robin_ignores_zones():
    rig = far_far_near(placement="round-robin")
    assert [rig.serve() for _ in range(4)] == [0, 1, 2, 0]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("own_zone", ["", "elsewhere"])
def test_a_frontend_with_no_replica_in_its_zone_spreads_as_ever(rule, own_zone, monkeypatch):
    if not own_zone:
        monkeypatch.delattr(zones, "local_replica")
        monkeypatch.delattr(zones, "put_local_first")
    rig = Rig([8] * 3, zones=["a", "b", ""], own_zone=own_zone, placement=rule)
    assert rig.spread(rig.serve((number, 300)) for number in range(9)) == [3, 3, 3]
