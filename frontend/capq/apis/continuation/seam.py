"""Joins a continuation's text to what the client has, so that nothing is repeated or lost.

White space at the end of the old text is left out of the new prompt. Tokenizers would join it to what
follows, and some chat templates trim it. So the engine writes it again, and the seam takes that off.
"""

from __future__ import annotations

from collections.abc import Sequence


class Seam:
    def __init__(self, sent: str, stop_strings: Sequence[str]) -> None:
        self.prompt_text = sent.rstrip()
        self.stop_string: str | None = None  # Set if one spans the seam, where the engine cannot see it.
        self._overlap = sent[len(self.prompt_text) :]
        self._stop_strings = stop_strings
        self._reach = max([2, *map(len, stop_strings)]) - 1
        self._tail = sent[-self._reach :]
        self._new: str | None = ""  # It is None once the seam is past.

    def feed(self, text: str, *, end: bool = False) -> str:
        """Takes the engine's next text, and gives what the client is to get now."""
        if self._new is None:
            return "" if self.stop_string else text
        self._new += text
        if len(self._new.lstrip()) < self._reach and not end:
            return ""
        new, self._new = self._without_overlap(self._new), None
        joined, seam = self._tail + new, len(self._tail)
        for stop in self._stop_strings:
            if 0 <= joined.find(stop, max(0, seam - len(stop) + 1)) < seam:
                self.stop_string = stop
                return ""
        return new

    def _without_overlap(self, new: str) -> str:
        if new.startswith(self._overlap):
            return new.removeprefix(self._overlap)
        # It was sampled differently. A new line keeps its indentation, which may carry meaning.
        words = new.lstrip()
        _, newline, indentation = new[: len(new) - len(words)].rpartition("\n")
        if newline and self._overlap.endswith("\n"):
            return indentation + words
        return (newline + indentation if newline and words else "") + words
