"""The settings of what models cost."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from capq.config.sections import Section

Money = Annotated[float, Field(ge=0, le=10**15, allow_inf_nan=False)]


class PriceConfig(Section):
    """What a million tokens of a model cost, in any one currency."""

    input: Money = 0
    """Tokens of a prompt that were not cached."""
    cached: Money | None = None
    """Tokens of a prompt that came from a cache. Default: `input`."""
    output: Money = 0
    """Tokens of an answer."""
