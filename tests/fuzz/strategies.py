"""Inputs that are nearly right get much further into a parser than random ones."""

import itertools
import string

from hypothesis import strategies as st

cuts = st.lists(st.integers(0, 1 << 16), max_size=6)


def short_text(most):
    """From a small alphabet, since Hypothesis takes seconds to index all of Unicode."""
    return st.text(string.printable + "\0é²\u2028🙂", max_size=most)


def split(data, cuts):
    offsets = sorted({0, len(data), *(cut % (len(data) + 1) for cut in cuts)})
    return [data[start:end] for start, end in itertools.pairwise(offsets)]


@st.composite
def mutated(draw, originals, fragments):
    """One of `originals`, with a few spans replaced by `fragments` or by random bytes."""
    data = draw(originals)
    insertions = st.sampled_from([b"", *fragments]) | st.binary(max_size=3)
    edits = st.tuples(st.integers(0, 1 << 16), st.sampled_from([0, 0, 1, 2, 16]), insertions)
    for at, length, insertion in draw(st.lists(edits, max_size=3)):
        at %= len(data) + 1
        data = data[:at] + insertion + data[at + length :]
    return data


def json_values(keys, words):
    """Any JSON, mostly made of the keys and words that the parser looks for."""
    texts = st.sampled_from([*words, "", "\ud83d", "é"]) | short_text(4)
    numbers = st.integers(-1, 3) | st.sampled_from([1 << 32, 1 << 64, -(1 << 70), 0.5, float("nan")])
    return st.recursive(
        st.none() | st.booleans() | numbers | texts,
        lambda values: (
            st.lists(values, max_size=3) | st.dictionaries(st.sampled_from(keys), values, max_size=3)
        ),
        max_leaves=8,
    )
