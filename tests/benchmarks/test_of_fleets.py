"""The benchmarks of brokers, faults and a real engine."""

import pytest

from testbed.small_runs import assert_prints
from tests.benchmarks.runs import OF_FLEETS, require_programs_of


@pytest.mark.parametrize("name", OF_FLEETS)
def test_it_prints_its_figures(name, places):
    require_programs_of(name)
    assert_prints(name, *OF_FLEETS[name], **places)
