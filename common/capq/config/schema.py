"""A whole configuration file."""

from __future__ import annotations

from collections.abc import Collection
from difflib import get_close_matches
from typing import Annotated, Self

from pydantic import Field, model_validator

from capq.config.broker import BrokerConfig
from capq.config.frontend import FrontendConfig
from capq.config.issuers import IssuerConfig
from capq.config.models import ModelConfig
from capq.config.pools import PoolConfig, PoolSettings
from capq.config.prices import PriceConfig
from capq.config.sections import Section
from capq.config.tenants import TenantConfig
from capq.config.values import ModelPattern
from capq.net.addresses import replica_key

MAX_TENANTS = 10_000

Name = Annotated[str, Field(min_length=1, max_length=256)]


def why_misspelt(pool: str, pools: Collection[str]) -> str:
    """Objects only to a near miss of a pool's name, since an unknown pool may be added at run time."""
    close = [] if pool in pools else get_close_matches(pool, pools, n=1, cutoff=0.7)
    return f"there is no pool {pool!r}; did you mean {close[0]!r}?" if close else ""


class _ProblemAt(ValueError):
    """An error from a check of the whole file. It names the key at fault, which pydantic cannot know."""

    def __init__(self, key: tuple[str, ...], cause: str) -> None:
        super().__init__(cause)
        self.key = key


class Config(Section):
    """A whole configuration file."""

    pools: Annotated[dict[Name, PoolConfig], Field(max_length=10_000)] = {}
    """By name. URLs on the command line make the pool `default`."""
    defaults: PoolSettings = PoolSettings()
    """Settings for every pool that does not have its own."""
    models: Annotated[dict[ModelPattern, ModelConfig], Field(max_length=10_000)] = {}
    """By the name that clients ask for, which may end in `*`. Other names go to the pools that list them."""
    prices: Annotated[dict[ModelPattern, PriceConfig], Field(max_length=10_000)] = {}
    """By the name of the model that serves, which may end in `*`. A model without a price costs nothing."""
    tenants: Annotated[dict[Name, TenantConfig], Field(max_length=MAX_TENANTS)] = {}
    """By name. If there are none, here or added at run time, no key is needed."""
    issuers: Annotated[tuple[IssuerConfig, ...], Field(max_length=100)] = ()
    """Those whose JWTs count as keys."""
    broker: BrokerConfig = BrokerConfig()
    frontend: FrontendConfig = FrontendConfig()

    @model_validator(mode="after")
    def _pools_are_not_misspelt(self) -> Self:
        named_at: dict[str, tuple[str, ...]] = {}
        for name, tenant in reversed(self.tenants.items()):
            named_at |= dict.fromkeys(tenant.pools, ("tenants", name, "pools"))
        for name, model in reversed(self.models.items()):
            named_at |= {target.pool: ("models", name, "targets") for target in model.targets}
        for pool, key in named_at.items():
            if cause := why_misspelt(pool, self.pools):
                raise _ProblemAt(key, cause)
        return self

    @model_validator(mode="after")
    def _providers_have_one_account(self) -> Self:
        """Refuses a provider's URL in a pool with another key, since a URL is one replica with one key."""
        accounts: dict[str, tuple[str, object]] = {}
        for name, pool in sorted(self.pools.items(), key=lambda each: not each[1].provider):
            uses: list[tuple[str, object]] = [(pool.fallback, None)] if pool.fallback else []
            for each in pool.replicas:
                uses.append(
                    (each.url, (each.api_key or pool.api_key, each.headers) if pool.provider else None)
                )
            for url, account in uses:
                if pool.provider:
                    accounts.setdefault(replica_key(url), (name, account))
                owner, known = accounts.get(replica_key(url), (name, account))
                if account != known:
                    cause = f"{url} is the provider of pool {owner!r}"
                    raise _ProblemAt(
                        ("pools", name), f"{cause}; only a provider with the same key may list it"
                    )
        return self

    @model_validator(mode="after")
    def _issuers_differ(self) -> Self:
        if len({each.issuer for each in self.issuers}) < len(self.issuers):
            raise _ProblemAt(("issuers",), "two have the same `issuer`; give one of them all its audiences")
        return self

    @model_validator(mode="after")
    def _keys_have_one_owner(self) -> Self:
        owners: dict[str, str] = {}
        for name, tenant in self.tenants.items():
            for key in tenant.all_key_hashes:
                if owners.setdefault(key, name) != name:
                    raise _ProblemAt(("tenants", name), f"one of its keys also belongs to {owners[key]!r}")
        return self
