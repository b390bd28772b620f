"""How a continuation's first text is joined to what the client has."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from capq.apis.continuation.seam import Seam


def joined(sent, pieces, stop_strings=()):
    seam = Seam(sent, stop_strings)
    return sent + "".join(map(seam.feed, pieces)) + seam.feed("", end=True)


@given(st.text("ab \n", max_size=12), st.integers(0, 12), st.sampled_from([(), ("never",)]))
def test_an_engine_that_writes_the_same_text_again_gives_that_text(text, cut, stop_strings):
    rest = text.removeprefix(Seam(text[:cut], ()).prompt_text)

    assert joined(text[:cut], rest, stop_strings) == text


@pytest.mark.parametrize(
    ("sent", "new", "whole"),
    [
        ("one ", "two", "one two"),
        ("one\n\n", "\ntwo", "one\n\ntwo"),
        ("one\n", " two", "one\ntwo"),
        ("if a:\n    b\n    ", "\nc", "if a:\n    b\n    \nc"),
        ("one\n", "", "one\n"),
    ],
)
def test_white_space_that_is_sampled_differently_is_not_doubled(sent, new, whole):
    assert joined(sent, new) == whole


def test_only_a_stop_string_across_the_seam_is_the_seams_to_find():
    assert joined("the EN", "D of it", ["END"]) == "the EN"
    assert joined("the EN", "TIRE", ["END"]) == "the ENTIRE"
