"""The benchmarks of what a request costs."""

import pytest

from testbed.small_runs import assert_prints
from tests.benchmarks.runs import OF_COST, require_programs_of


@pytest.mark.parametrize("name", OF_COST)
def test_it_prints_its_figures(name, places):
    require_programs_of(name)
    assert_prints(name, *OF_COST[name], **places)
