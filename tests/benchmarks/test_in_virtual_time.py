"""The benchmarks that start no server, and the list of all."""

import re

import pytest

from capq.broker.core.placement import fitted
from tests.benchmarks.runs import IN_VIRTUAL_TIME, OF_COST, OF_FLEETS, PARTS, ROOT, TOO_SLOW, assert_prints


def test_every_benchmark_is_listed():
    folder = ROOT / "benchmarks"
    found = {
        ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__main__")
        for file in folder.rglob("*.py")
        if file.stem == "__main__" or re.search(r"^if __name__ ==", file.read_text(), re.MULTILINE)
    }
    assert found == {*IN_VIRTUAL_TIME, *OF_COST, *OF_FLEETS, *TOO_SLOW, *PARTS}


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


@pytest.mark.parametrize("name", TOO_SLOW)
def test_a_slow_one_shows_its_help(name):
    assert_prints(name, "--help", "usage:")
