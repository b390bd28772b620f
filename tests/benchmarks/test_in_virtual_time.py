"""The benchmarks that start no server, and the list of all."""

import re

import pytest

from capq.broker.core.placement import fitted
from testbed.small_runs import ROOT, assert_prints
from tests.benchmarks.runs import APART, IN_VIRTUAL_TIME, OF_COST, OF_FLEETS, ON_A_MOCK_VLLM, PARTS


def test_every_benchmark_is_listed():
    folder = ROOT / "benchmarks"
    found = {
        ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__main__")
        for file in folder.rglob("*.py")
        if file.stem == "__main__" or re.search(r"^if __name__ ==", file.read_text(), re.MULTILINE)
    }
    assert found == {*IN_VIRTUAL_TIME, *OF_COST, *OF_FLEETS, *ON_A_MOCK_VLLM, *APART, *PARTS}
    for name, file in APART.items():
        assert f'assert_prints("{name}"' in (ROOT / "tests" / file).read_text()


@pytest.mark.parametrize("name", sorted(IN_VIRTUAL_TIME.keys() - {"routing.fit"}))
def test_it_prints_its_figures(name, places):
    assert_prints(name, *IN_VIRTUAL_TIME[name], **places)


@pytest.mark.plain
def test_constants_can_be_fitted(places):
    constant = next(filter(str.isupper, vars(fitted)))
    assert_prints("routing.fit", *IN_VIRTUAL_TIME["routing.fit"], constant=constant, **places)


@pytest.mark.plain
def test_the_sweep_compares_with_perfect_knowledge(places):
    arguments = "{chats} {agents} --perfect --only chat agents-host"
    assert_prints("routing.simulated", arguments, r"geometric mean +\d", **places)
