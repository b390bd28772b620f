"""A large change of pools comes in steps, which lose nothing on the way, and other pools are left alone."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from capq.broker import pool_steps
from capq.broker.core import Broker, Probe
from capq.config.broker import BrokerConfig
from capq.config.pools import PoolConfig

URLS = [f"http://gpu-{number}" for number in range(6)]
POOLS = st.dictionaries(
    st.sampled_from("abcdef"),
    st.builds(
        lambda urls, capacity, drained: PoolConfig(replicas=urls, capacity=capacity, drained=drained),
        st.lists(st.sampled_from(URLS), unique=True, max_size=3),
        st.integers(1, 2),
        st.booleans(),
    ),
)


def steps(current, wanted, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool_steps, "ENTRIES_IN_A_STEP", size)
        made, is_last = [], False
        while not is_last:
            current, is_last = pool_steps.next_step(current, wanted)
            made.append(current)
    return made


def urls_of(pools):
    return {entry.url for pool in pools.values() for entry in pool.replicas}


def settled(core):
    """Passes every probe, and describes the fleet."""
    for url in URLS:
        core.probed(url, Probe.PASSED, "", 0)
    core.flush(0)
    replicas = {
        each.url: (each.pools, each.state, each.limit, each.settings) for each in core.views.replicas(0)
    }
    free = {name: {each.url for each in pool.free} for name, pool in core._fleet.pools.items()}
    return replicas, free, list(core._fleet.routes.values())


def test_each_step_changes_a_bounded_number_of_pools():
    wanted = {name: PoolConfig(replicas=[url]) for name, url in zip("abcdef", URLS, strict=True)}
    assert [len(step) for step in steps({}, wanted, 4)] == [2, 4, 6]


@given(POOLS, POOLS)
def test_no_step_lacks_a_pool_or_a_replica_that_stays(current, wanted):
    *earlier, last = steps(current, wanted, 2)

    assert list(last.items()) == list(wanted.items())
    for step in earlier:
        assert step.keys() >= current.keys()
        assert urls_of(step) >= urls_of(current) & urls_of(wanted)


@given(POOLS, POOLS)
def test_the_steps_leave_the_core_as_if_it_had_started_with_the_new_pools(current, wanted):
    core = Broker("old", BrokerConfig(), current, 0, recover=False)
    settled(core)
    for step in steps(current, wanted, 2):
        core.configure(step, 0)

    assert settled(core) == settled(Broker("new", BrokerConfig(), wanted, 0, recover=False))
