"""Chooses how much of a text goes into the new prompt. The new run must write the rest again.

A prompt must end where a token ended. The whole text does, unless the engine has held characters back, as
vLLM does for stop strings, or the text ends in white space, which tokenizers and templates change. The end
of a word does too.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

MAX_DRAWS = 8  # A sampled run repeats the last word only by chance. Each that does not costs a few tokens.
SEARCHED_CHARACTERS = 4096

# Some tool parsers take all output for a call if it starts with a bracket.
_WORD_END = re.compile(r"(?<=\w)(?=[^\w'\u2019\[{<])")


def seams(text: str, stop_strings: Sequence[str], *, is_greedy: bool) -> list[int]:
    """Lists the lengths of the text to try, in order."""
    whole = [] if stop_strings or text[-1:].isspace() else [len(text)]
    # The engine finds a stop string only in its own output, so it must write any that may have begun.
    begun = [size for stop in stop_strings for size in range(1, len(stop)) if text.endswith(stop[:size])]
    last = len(text) - max(begun, default=0)
    ends = (match.start() for match in _WORD_END.finditer(text, max(0, last - SEARCHED_CHARACTERS), last + 1))
    word = max(ends, default=0)
    # A greedy run repeats the word for certain, which shows that it has taken up the text.
    return [word, *whole] if is_greedy else [*whole, *[word] * MAX_DRAWS]
