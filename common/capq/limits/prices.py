"""What the tokens of each model cost."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Final

from capq.engines.models import ModelPatterns
from capq.protocol.messages import ModelPrice, UsageReport

TOKENS_PRICED: Final = 1e6


class Price:
    """The cost of one token of each kind."""

    def __init__(self, listed: ModelPrice) -> None:
        self.input = listed.input / TOKENS_PRICED
        self.cached = listed.cached / TOKENS_PRICED
        self.output = listed.output / TOKENS_PRICED
        self.is_free = not (self.input or self.cached or self.output)

    def of(self, report: UsageReport) -> float:
        prompt, cached, output = report.prompt_tokens, report.cached_tokens, report.output_tokens
        return (prompt - cached) * self.input + cached * self.cached + output * self.output


FREE: Final = Price(ModelPrice())


class Prices:
    """Finds a model's price."""

    def __init__(self, listed: Iterable[ModelPrice] = ()) -> None:
        self.listed = tuple(listed)
        self._by_name = {each.model: Price(each) for each in self.listed}
        self._patterns = ModelPatterns(self._by_name)

    def of(self, model: str) -> Price:
        return self._by_name.get(self._patterns.find(model), FREE)
