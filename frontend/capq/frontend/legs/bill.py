"""Works out what one request costs its tenant.

A request costs the tokens of its one answer, as far as engines got with it, however it ends. One that no
engine took costs nothing. What is computed again after a replica's failure is paid for once.
"""

from __future__ import annotations

from time import monotonic
from typing import Final

from capq.frontend.legs.leg import Leg
from capq.protocol.acquires import BYTES_PER_TOKEN
from capq.protocol.enums import Outcome
from capq.protocol.messages import UINT32_MAX, Acquire, Usage

UNTAKEN: Final = (Outcome.REFUSED, Outcome.UNREACHABLE)

MIN_TIMED_TOKENS: Final = 8  # The time of a shorter answer is mostly that of its prompt.
REMEMBERED_TOKENS: Final = 5000
# Until a pool has served an answer, it is taken to write short answers quickly.
FIRST_TOKENS_PER_S: Final = 2000.0
FIRST_MAX_TOKENS: Final = 256
MAX_UNSEEN_TOKENS: Final = 32_768  # For a request without a limit, on a replica that tells no context length.


class PoolPace:
    """How fast the engines of one pool write an answer. It tells how far one got that nobody saw."""

    def __init__(self) -> None:
        self._tokens_per_s = FIRST_TOKENS_PER_S
        self._tokens = 0.0

    def learn(self, tokens: float, took_s: float) -> None:
        """Takes one answer, which counts in proportion to its length."""
        if tokens >= MIN_TIMED_TOKENS and took_s > 0:
            self._tokens = min(self._tokens, REMEMBERED_TOKENS) + tokens
            self._tokens_per_s += (tokens / took_s - self._tokens_per_s) * tokens / self._tokens

    def tokens_in(self, seconds: float) -> int:
        tokens = int(seconds * self._tokens_per_s)
        return tokens if self._tokens else min(tokens, FIRST_MAX_TOKENS)


class Bill:
    """Adds up the legs of one request."""

    def __init__(self) -> None:
        self.is_taken = False  # An engine has taken it.
        self.is_empty = False  # Its answer is a stream that has ended well, and had no event.
        self.acquire: Acquire | None = None  # That of the last leg that was taken, whose price it has.
        self._prompt_tokens = 0
        self._output_tokens = 0

    def add_prefill(self, leg: Leg) -> None:
        if leg.was_taken():
            self.is_taken = True
            self._prompt_tokens = leg.usage().prompt_tokens or self._prompt_tokens

    def add(self, leg: Leg, outcome: Outcome, acquire: Acquire, pace: PoolPace) -> None:
        """Takes a leg that is ending."""
        if outcome in UNTAKEN or not leg.was_taken():
            return
        self.is_taken, self.acquire = True, acquire
        usage, took_s, sequences = leg.usage(), monotonic() - leg.sent_at, acquire.sequences or 1
        output = usage.output_tokens
        if outcome is Outcome.SERVED:
            pace.learn(output / sequences, took_s)
            self.is_empty = not any(usage) and leg.status > 0 and leg.reader.is_stream
            if self.is_empty:  # With no count at all, the broker would charge its estimate of the output.
                self._prompt_tokens = round(acquire.prompt_bytes / BYTES_PER_TOKEN)
        elif acquire.generates and not (output or acquire.streaming or leg.tells_error()):
            output = unseen_tokens(pace, took_s, acquire, leg.replica.info.context_length)
        self._prompt_tokens = usage.prompt_tokens or self._prompt_tokens
        self._output_tokens = max(self._output_tokens, output)

    def total(self, seen: Usage) -> Usage:
        """Completes what was seen of an answer that has not ended well."""
        prompt = seen.prompt_tokens or self._prompt_tokens
        return Usage(prompt, seen.cached_tokens, max(seen.output_tokens, self._output_tokens))


def unseen_tokens(pace: PoolPace, took_s: float, acquire: Acquire, context_length: int) -> int:
    """Estimates what an engine has written of an answer that it would have sent only when it was whole."""
    most = acquire.max_tokens or context_length or MAX_UNSEEN_TOKENS
    return min(min(pace.tokens_in(took_s), most) * (acquire.sequences or 1), UINT32_MAX)
