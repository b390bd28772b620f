"""What a pool learns about its engines and its traffic. Nothing here starts from a guess in seconds."""

from __future__ import annotations

import itertools
from typing import Final

from capq.broker.core.placement.cache.hits import Found, Hits
from capq.broker.core.placement.cache.nodes import CacheEntry
from capq.broker.core.placement.ewma import Ratio, Regression
from capq.broker.core.placement.returns import Returns
from capq.protocol.acquires import BYTES_PER_TOKEN
from capq.protocol.messages import Release

MIN_BYTES_PER_TOKEN: Final = 0.5  # with fewer, the engine added to the prompt, as from a stored response
# Attention makes a token cost more the later it comes. In common transformers the cost has doubled
# at about 32,000 tokens, whatever the hardware.
DOUBLING_BYTES: Final = 128_000
STEP_WORK: Final = 8_000  # about what an engine batches into one step: 2,000 tokens

_ATTENTION: Final = 1 / (2 * DOUBLING_BYTES)


def prefill_work(cached: float, size: float) -> float:
    """Gives the work of computing a prompt from `cached` on. Its unit is one byte at a prompt's start."""
    return (size - cached) * (1 + (size + cached) * _ATTENTION)


class Estimates:
    def __init__(self) -> None:
        self.prompt_numbers = itertools.count(1)
        self.work_s = 0.0
        """Seconds for a unit of work. Zero until it is known, and where there is no prefill to speak of."""
        self.first_token = Regression()
        """Seconds to the first token, by the work up to it."""
        self.work = Ratio()
        self.running_s = Ratio()
        self.output_tokens = Ratio()
        self.bytes_per_token = Ratio(BYTES_PER_TOKEN, weight=100)
        self.reports_cached = False
        """Whether `usage` has ever counted cached tokens. Many engines always say 0."""
        self.hits = Hits()
        self.returns = Returns()
        self._byte_work = Ratio(1.0, weight=1)  # In the prompts of returning conversations.
        self._whole_answer = Regression()

    def work_of(self, found: Found, size: int) -> float:
        """Gives the work that a prompt is expected to take, with the loading of what left the KV memory."""
        hits = self.hits
        loaded = found.below * hits.rates[found.depth]
        return prefill_work(found.in_kv * hits.rates[0] + loaded, size) + loaded * hits.load_work.value

    def recompute_s(self, size: float) -> float:
        """Gives the time to compute so much text of conversations, none of which is cached."""
        return size * self._byte_work.value * self.work_s

    def arrived(self, work: float, size: int, last_turn: CacheEntry | None, now: float) -> None:
        """Learns from a new prompt. It has a `last_turn` if it is a conversation's return."""
        self.work.add(work)
        self.returns.arrived(size, last_turn, now)
        if last_turn:
            self._byte_work.add(prefill_work(0, size), size)

    def timed(self, work: float, first_token_s: float) -> None:
        self.first_token.add(work, first_token_s)
        self.work_s = self.first_token.slope or self._whole_answer.slope

    def timed_match(self, found: Found, known_work: float, first_token_s: float) -> bool:
        """Learns from a first token what the deepest part of a match cost. Says whether it seems a miss.

        `known_work` is all else that came before that token.
        """
        hits, start = self.hits, found.in_kv if found.below else 0
        miss_work = prefill_work(start, found.in_kv + found.below)
        if miss_work < known_work:  # The error in that would hide the difference.
            return False
        work = self.first_token.x_at(first_token_s) - known_work
        if work > 2 * miss_work:  # Something else held it up.
            return False
        is_hit, depth = work < miss_work / 2, found.depth if found.below else 0
        if hits.accuracy is None:  # An engine's own count is better.
            hits.saw(depth, float(is_hit))
        if found.below and (is_hit or (hits.accuracy is not None and hits.rates[depth] == 1)):
            hits.load_work.add(max(0.0, work), found.below)
        return not is_hit

    def ended(self, size: int, untimed_work: float, release: Release, running_s: float) -> None:
        """Learns from a release. `untimed_work` is the prefill while it ran, if it had no first token."""
        self.running_s.add(running_s)
        if release.prompt_tokens and size:
            if size >= MIN_BYTES_PER_TOKEN * release.prompt_tokens:
                self.bytes_per_token.add(size, release.prompt_tokens)
            self.reports_cached |= release.cached_tokens > 0
        if output := release.output_tokens:
            self.output_tokens.add(output)
            if untimed_work > STEP_WORK:
                # time = work * work_s + output * token_s. Over `output` that is a line, in which
                # short answers, which tell the most about prefill, weigh the most.
                self._whole_answer.add(untimed_work / output, running_s / output)
                self.work_s = self.first_token.slope or self._whole_answer.slope
