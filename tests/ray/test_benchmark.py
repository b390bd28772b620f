"""The benchmark of Ray's routers, at its smallest size. It starts a cluster of its own."""

from testbed.small_runs import assert_prints
from tests.ray import require_ray

require_ray()


def test_it_prints_a_row_for_capq():
    assert_prints("ray_serve", "--replicas 1 --routers 1 --mean-s 0.01 --seconds 0.3", r"\| capq \| \d")
