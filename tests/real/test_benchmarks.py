"""The benchmarks that keep a core busy even at their smallest size. tests/benchmarks/ runs the others."""

from testbed.outside.programs import require, require_model
from testbed.small_runs import assert_prints


def test_streams_are_cut_on_a_real_engine():
    require("llama-server")
    require_model()
    assert_prints("resilience.resuming", "llama.cpp --feature plain --points 2", r"2 cut, [12] resumed")


def test_instructions_are_counted():
    for program in ("valgrind", "callgrind_control", "h2load"):
        require(program)
    assert_prints("cost.instructions", "http2", r"http2 +\d")
