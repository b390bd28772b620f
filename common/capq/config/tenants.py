"""The settings of tenants."""

from __future__ import annotations

from hashlib import sha256
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from capq.config.prices import Money
from capq.config.sections import Section
from capq.config.values import ApiKey, Count, KeyHash, ModelPattern, listed

Priority = Literal["batch", "low", "normal", "high"]
Rate = Annotated[int, Field(ge=1, le=10**15)]


class BudgetConfig(Section):
    """The most that a tenant may use in a period. It has either `tokens` or `spend`."""

    tokens: Annotated[int, Field(ge=0, le=10**15)] | None = None
    """LLM tokens, of prompts and answers."""
    spend: Money | None = None
    """Money, by `prices`. Once it is spent, models without a price still serve."""
    per: Literal["day", "week", "month"] = "month"
    """The period, in UTC. A week starts on Monday."""

    @model_validator(mode="after")
    def _has_one_unit(self) -> Self:
        if (self.tokens is None) == (self.spend is None):
            raise ValueError("a budget needs either `tokens` or `spend`")
        return self


class TenantConfig(Section):
    """A team or an application. Its limits hold over all frontends."""

    keys: Annotated[tuple[ApiKey, ...], BeforeValidator(listed)] = Field(default=(), repr=False)
    """Its API keys. List the old and the new one while you rotate."""
    key_hashes: Annotated[tuple[KeyHash, ...], BeforeValidator(listed)] = ()
    """The same as SHA-256 in hex, so that the file holds no secret."""
    pools: Annotated[tuple[str, ...], BeforeValidator(listed)] = ()
    """The pools that it may use. Default: all but providers."""
    models: Annotated[tuple[ModelPattern, ...], BeforeValidator(listed)] = ()
    """The names that it may ask for. A name may end in `*`. Default: all."""
    weight: Annotated[float, Field(ge=0.001, le=1_000_000)] = 1
    """Its share of a pool's work while others want more too."""
    requests_per_minute: Rate | None = None
    """Its limit on the rate of requests. Default: no limit."""
    request_burst: Rate | None = None
    """The most requests that it may send at once under that rate. Default: a minute's worth."""
    tokens_per_minute: Rate | None = None
    """LLM tokens, of prompts and answers. Default: no limit."""
    token_burst: Rate | None = None
    """The most LLM tokens that it may use at once under that rate. Default: a minute's worth."""
    max_concurrent: Count | None = None
    """Requests that it may have waiting or running. Default: no limit."""
    budget: BudgetConfig | None = None
    """Past it, its requests get 429 with the code `insufficient_quota`. Default: no limit."""
    priority: Priority = "normal"
    """The priority of a request without `x-capq-priority`."""
    max_priority: Priority | None = None
    """The highest priority that a request may ask for. Default: `priority`."""
    cache_salt: str | None = Field(default=None, repr=False)
    """Any text. Tenants that have the same one share cached prompts. Default: a salt of its own."""

    @property
    def all_key_hashes(self) -> tuple[str, ...]:
        return (*(sha256(key.encode()).hexdigest() for key in self.keys), *self.key_hashes)

    @model_validator(mode="after")
    def _bursts_have_rates(self) -> Self:
        buckets = (self.request_burst, self.requests_per_minute), (self.token_burst, self.tokens_per_minute)
        if any(burst and not rate for burst, rate in buckets):
            raise ValueError("a burst needs its rate: `requests_per_minute` or `tokens_per_minute`")
        return self
