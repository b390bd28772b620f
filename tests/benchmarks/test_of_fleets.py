"""The benchmarks of brokers, faults and a real engine."""

import pytest

from tests.benchmarks.runs import OF_FLEETS, assert_prints


@pytest.mark.parametrize("name", OF_FLEETS)
def test_it_prints_its_figures(name, places):
    assert_prints(name, *OF_FLEETS[name], **places)
