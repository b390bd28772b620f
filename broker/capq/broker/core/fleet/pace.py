"""How fast one replica has lately made tokens, and under what load. slowness.py compares it with others."""

from __future__ import annotations

from collections import deque
from typing import Final

from capq.broker.core.fleet.work import Work
from capq.protocol.enums import Outcome
from capq.protocol.messages import BATCH_PRIORITY, Release

ANSWERS: Final = 3  # It keeps so many for each model.
FEWEST_TOKENS: Final = 8  # A shorter answer tells more of its start than of its pace.
GRACE_S: Final = 2.0  # An unfinished request says nothing before this, since any process may pause.
FASTEST_TOKEN_S: Final = 0.001  # A faster stream was held back and sent whole, as Ollama's tool calls are.
# Each step reads every running prompt. So this much of one, about 2,000 tokens, counts as one more request.
PROMPT_BYTES_AS_REQUEST: Final = 8_000


class TimedAnswer:
    """The time that one answer took for each token, and the replica's mean load meanwhile."""

    def __init__(self, token_s: float, own_token_s: float, load: float, at: float) -> None:
        self.token_s = token_s
        self.own_token_s = own_token_s  # Without the time in which other prompts were being prefilled.
        self.load = load
        self.at = at


class Pace:
    """Sums a replica's load over time, so that each answer can tell what ran beside it."""

    def __init__(self) -> None:
        self.answers: dict[str, deque[TimedAnswer]] = {}  # By model, the oldest first.
        self._load = 0.0  # In requests, of every class.
        self._load_s = 0.0  # Its integral up to `_at`.
        self._prefills = 0  # The streams that have had no first token.
        self._prefilling_s = 0.0  # How long there have been any, up to `_at`.
        self._at = 0.0

    def started(self, work: Work) -> None:
        self._begin_timing(work, work.granted_at)
        self._load += _weight(work)
        if work.streams and work.first_token_at > work.granted_at:
            work.is_prefilling = True
            self._prefills += 1

    def first_token(self, work: Work, now: float) -> None:
        self._begin_timing(work, now)
        self._end_prefill(work)

    def ended(self, work: Work, tokens: int, now: float) -> None:
        self._advance(now)
        self._load -= _weight(work)
        self._end_prefill(work)
        # An engine may pause batch work for the sake of others.
        if tokens >= FEWEST_TOKENS and work.slots == 1 and work.acquire.priority != BATCH_PRIORITY:
            answer = self.answer(work, tokens, now)
            if answer.token_s >= FASTEST_TOKEN_S:
                if work.model not in self.answers:
                    self.answers[work.model] = deque(maxlen=ANSWERS)
                self.answers[work.model].append(answer)

    def answer(self, work: Work, tokens: int, now: float) -> TimedAnswer:
        """Times a request from its first token, or from its grant if it is not streamed."""
        took_s = now - (work.first_token_at if work.first_token_at <= now else work.granted_at)
        self._advance(now)
        load = (self._load_s - work.load_s) / took_s if took_s > 0 else 1.0
        own_s = took_s - (self._prefilling_s - work.prefilling_s)
        return TimedAnswer(took_s / tokens, own_s / tokens, max(1.0, load), now)

    def _begin_timing(self, work: Work, now: float) -> None:
        self._advance(now)
        work.load_s, work.prefilling_s = self._load_s, self._prefilling_s

    def _end_prefill(self, work: Work) -> None:
        if work.is_prefilling:
            work.is_prefilling = False
            self._prefills -= 1

    def _advance(self, now: float) -> None:
        passed_s = now - self._at
        self._at = now
        self._load_s += self._load * passed_s
        if self._prefills:
            self._prefilling_s += passed_s


def timed_tokens(work: Work, release: Release, usual_run_s: float, now: float) -> int:
    """Gives the tokens by which to time a request that has ended, or 0 if it tells nothing of the pace.

    The clients of a slow replica may all give up. So a stream counts too if it outlasted a usual answer.
    """
    if release.outcome is Outcome.SERVED:
        return release.output_tokens
    was_given_up = release.outcome is Outcome.UNSPECIFIED and release.output_tokens > 0
    if was_given_up and now - work.first_token_at > max(GRACE_S, usual_run_s):
        return max(release.output_tokens, FEWEST_TOKENS)  # That is in its replica's favour.
    return 0


def _weight(work: Work) -> float:
    return work.slots + work.acquire.prompt_bytes / PROMPT_BYTES_AS_REQUEST
