"""What a provider has said that it will still take. All frontends share that, as they share its key."""

from __future__ import annotations

import math
from enum import Enum
from typing import Final

from capq.protocol.acquires import BYTES_PER_TOKEN
from capq.protocol.messages import Acquire, ProviderLimits

LONGEST_PAUSE_S: Final = 300.0  # One request then tests a longer one, so that a wrong header heals.
MAX_MODELS: Final = 1000


class AccountFault(Enum):
    """Why a provider takes no request, however long capq pauses."""

    NO_CREDIT = "it has no credit left"
    WRONG_KEY = "it refuses its key"


class _Quota:
    """How much of one unit is left, until the provider's count starts again."""

    def __init__(self) -> None:
        self.left = 0.0
        self.reset_at = -math.inf

    def told(self, left: float, reset_s: float, now: float) -> None:
        if reset_s > 0 and left >= 0:
            self.left, self.reset_at = left, now + min(reset_s, LONGEST_PAUSE_S)

    def opens_at(self, amount: float) -> float:
        return self.reset_at if amount > self.left else -math.inf


class _OfModel:
    def __init__(self) -> None:
        self.requests, self.tokens = _Quota(), _Quota()
        self.paused_until = -math.inf

    def opens_at(self, tokens: float) -> float:
        return max(self.paused_until, self.requests.opens_at(1), self.tokens.opens_at(tokens))


class Allowance:
    """Keeps one provider's limits for each model, since providers count each apart."""

    def __init__(self) -> None:
        self._models: dict[str, _OfModel] = {}

    def told(self, model: str, limits: ProviderLimits, now: float) -> None:
        own = self._models[model] = self._models.pop(model, _OfModel())
        if len(self._models) > MAX_MODELS:
            del self._models[next(iter(self._models))]
        own.requests.told(limits.requests_left, limits.requests_reset_s, now)
        own.tokens.told(limits.tokens_left, limits.tokens_reset_s, now)
        if limits.retry_after_s > 0:
            own.paused_until = max(own.paused_until, now + min(limits.retry_after_s, LONGEST_PAUSE_S))

    def opens_at(self, acquire: Acquire) -> float:
        """Says from when the provider would take a request."""
        if (own := self._models.get(acquire.model)) is None:
            return -math.inf
        return own.opens_at(_tokens(acquire))

    def pauses_s(self, now: float) -> dict[str, float]:
        """Lists the models for which it takes no request at all, each with how long that still lasts."""
        return {model: at - now for model, own in self._models.items() if (at := own.opens_at(1)) > now}

    def take(self, acquire: Acquire) -> None:
        """Counts a request that the provider's last word does not include."""
        if own := self._models.get(acquire.model):
            own.requests.left -= 1
            own.tokens.left -= _tokens(acquire)


def _tokens(acquire: Acquire) -> float:
    return max(1.0, acquire.prompt_bytes / BYTES_PER_TOKEN)
