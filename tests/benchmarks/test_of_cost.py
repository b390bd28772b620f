"""The benchmarks of what a request costs."""

import pytest

from tests.benchmarks.runs import OF_COST, assert_prints


@pytest.mark.parametrize("name", OF_COST)
def test_it_prints_its_figures(name, places):
    assert_prints(name, *OF_COST[name], **places)
