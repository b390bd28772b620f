"""A frontend's copy of the pools and replicas. It outlives the broker that sent it."""

from __future__ import annotations

import string
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Final
from urllib.parse import quote

from msgspec.structs import replace

from capq.apis.http import is_under
from capq.apis.translation.translation import CHAT_ROUTE, TRANSLATED_ROUTES
from capq.engines import ENGINES, engine_named
from capq.engines.engine import Engine
from capq.engines.models import ModelNames, ModelPatterns
from capq.limits.prices import Prices
from capq.net.addresses import replica_key, replica_url
from capq.net.credentials import has_credential
from capq.protocol.enums import ReplicaState
from capq.protocol.messages import (
    DECODE,
    PREFILL,
    Acquire,
    Issuer,
    ModelRoute,
    PoolRoute,
    ReplicaInfo,
    Routes,
    TargetRoute,
    TenantInfo,
)
from capq.session.keys import KeyTable

MAX_CHOSEN: Final = 1024
MAX_CHOSEN_PATH_LENGTH: Final = 256

_ROUTES_OF: Final = {engine.name: {*engine.routes, *engine.api_routes.split()} for engine in ENGINES}

# A path, a model, the pools of the tenant, and perhaps a word that keeps the answer apart.
Question = tuple[str, str, tuple[str, ...]] | tuple[str, str, tuple[str, ...], str]


class Target:
    """One place where a request may be served."""

    def __init__(
        self,
        pool: PoolRoute,
        name: str,
        *,
        is_fallback: bool = False,
        listed: TargetRoute | None = None,
        may_cross: bool = False,
    ) -> None:
        self.pool = pool
        self.name = name  # What the pool is asked for, which may be one of its aliases.
        self.model = pool.aliases.get(name, name)
        self.is_fallback = is_fallback  # It is the pool's fallback server, and none of its replicas.
        self.listed = listed  # Its entry under `models`, if it has one.
        self.may_cross = may_cross  # Earlier turns may have been served by another maker's model.
        self.labels = [(b"x-capq-pool", _label(pool.name))]  # They tell the client who has served it.
        if listed:
            self.labels.append((b"x-capq-model", _label(self.model)))


def _label(name: str) -> bytes:
    return quote(name, safe=string.punctuation).encode()


class PoolFacts:
    """What the replicas of one pool come to, taken together."""

    def __init__(self, replicas: Sequence[ReplicaInfo], declared: Sequence[str]) -> None:
        unheard = next((each.url for each in replicas if each.is_unheard), "")
        self.models = ModelNames(replicas, unheard, declared)
        self.engines = frozenset(engine for each in replicas if (engine := engine_named(each.engine)).name)
        self.prefillers = [each.url for each in replicas if each.role == PREFILL]
        self.has_devices = any(each.device for each in replicas)
        self.adds_keys = has_credential(name for each in replicas for name in each.headers)
        """Whether capq sends any of them a header that looks like a credential."""
        self.refuses_key = any(each.refuses_key for each in replicas)
        self.unfit_for_tenants: dict[tuple[str, bool], tuple[str, ...]] = {}  # `admission.caches` fills it.
        self._replicas = {each.url: each for each in replicas}
        self._lacking: dict[str, tuple[str, ...]] = {}

    def lacking(self, route: str) -> tuple[str, ...]:
        """Lists those that lack a known route. Of a route that no engine claims, capq cannot tell that."""
        route = CHAT_ROUTE if route in TRANSLATED_ROUTES else route
        if (urls := self._lacking.get(route)) is None:
            is_claimed = any(route in each for each in _ROUTES_OF.values())
            urls = self._lacking[route] = tuple(
                url
                for url, info in self._replicas.items()
                if route in info.lacking_routes
                or (is_claimed and route not in _ROUTES_OF.get(info.engine, [route]))
            )
        return urls

    def may_have_route(self, route: str, model: str) -> bool:
        """Says whether any that could serve the model may have the route, be it up or down."""
        lacking = self.lacking(route)
        return not (lacking and set(lacking).issuperset(self.models.who_may_serve(model, self._replicas)))


class RouteTable:
    """Says which pool serves a path and a model, and which of its replicas are up."""

    def __init__(self) -> None:
        self.pools: dict[str, PoolRoute] = {}
        self.replicas: dict[str, ReplicaInfo] = {}
        self.applications: dict[str, PoolRoute] = {}  # the gRPC pools
        self.tenants: dict[str, TenantInfo] = {}
        self.lacks_tenants = False  # There may be others, so a key that is not known may still be good.
        self.keys = KeyTable()
        self.prices = Prices()
        self.issuers: dict[str, Issuer] = {}
        self.models: dict[str, ModelRoute] = {}  # by the name in the settings
        self.has_weights = False
        self.shared: set[str] = set()  # the replicas that tenants with different cache salts may use
        self.chosen: dict[Question, tuple[Target, ...]] = {}  # since the last change
        self.version = 0
        self.is_populated = False
        self.has_seen_replica = False
        self._patterns = ModelPatterns()
        self._by_prefix: dict[str, list[PoolRoute]] = {}
        self._facts: dict[str, PoolFacts] = {}  # since the last change
        self._engines_with_choice: list[Engine] | None = None

    @property
    def needs_keys(self) -> bool:
        return self.lacks_tenants or bool(self.tenants or self.issuers)

    def served_model(self, acquire: Acquire) -> str:
        """Gives the model that answers a request, as usage and prices name it."""
        if not (pool := self.pools.get(acquire.pool)):
            return acquire.model
        return self.facts(pool).models.served_as(
            acquire.model, is_elsewhere=acquire.to_fallback or pool.provider
        )

    def set_routes(self, routes: Routes, *, keep_others: bool = False) -> None:
        """Replaces the pools, tenants and models.

        `keep_others` is for a broker that has just started, and may yet be told of pools added at run time.
        """
        told = {pool.name: self._with_known_replicas(pool) for pool in routes.pools}
        self.pools = (self.pools if keep_others else {}) | told
        pools = self.pools.values()
        urls = [url for pool in pools for url in pool.replicas]
        self.replicas = {url: self.replicas.get(url) or ReplicaInfo(url) for url in urls}
        self.applications = {pool.application: pool for pool in pools if pool.protocol == "grpc"}
        self.has_seen_replica |= any(pool.fallback for pool in pools)
        self._by_prefix = {}
        for pool in pools:
            if pool.protocol == "http":
                self._by_prefix.setdefault(pool.route_prefix.rstrip("/"), []).append(pool)
        self.lacks_tenants = routes.lacks_tenants and (self.lacks_tenants or not self.is_populated)
        self.tenants = (self.tenants if routes.lacks_tenants else {}) | {
            each.name: each for each in routes.tenants
        }
        self.keys.set_configured(self.tenants.values())
        self.prices, self.issuers = Prices(routes.prices), {each.issuer: each for each in routes.issuers}
        self.models = {model.name: model for model in routes.models}
        self._patterns = ModelPatterns(self.models)
        self.has_weights = any(target.weight for model in routes.models for target in model.targets)
        self.shared = _shared_replicas(
            [pool for pool in pools if not pool.provider], list(self.tenants.values())
        )
        self.is_populated = True
        self._changed()

    def set_replica(self, info: ReplicaInfo) -> None:
        known = self.replicas.get(info.url)
        if known and known.state is ReplicaState.UP and info.state is ReplicaState.STARTING:
            return  # a new broker knows less than we do
        self.replicas[info.url] = info
        self.has_seen_replica |= info.state is ReplicaState.UP
        self._changed()

    def under(self, path: str) -> Sequence[PoolRoute]:
        """Finds the HTTP pools with the longest prefix of the path, on whole segments."""
        prefixes = self._by_prefix
        if len(prefixes) == 1 and "" in prefixes:
            return prefixes[""]
        matches = (prefix for prefix in prefixes if is_under(path, prefix))
        longest = max(matches, key=len, default=None)
        return () if longest is None else prefixes[longest]

    def entry_for(self, model: str) -> ModelRoute | None:
        """Finds a name under `models`."""
        if not (model and self.models):
            return None
        return self.models.get(self._patterns.find(model))

    def may_use(self, tenant: TenantInfo, pool: PoolRoute) -> bool:
        return pool.name in tenant.pools if tenant.pools else not (pool.provider and self.tenants)

    def choose(self, pools: Sequence[PoolRoute], model: str) -> PoolRoute | None:
        """Chooses the first pool that fits a model and is up, else the first that fits."""
        fitting = self.fitting(self.without_guessed_providers(pools, model), model)
        return next((pool for pool in fitting if self.up(pool, model)), fitting[0] if fitting else None)

    def without_guessed_providers(self, pools: Sequence[PoolRoute], model: str) -> Sequence[PoolRoute]:
        """Beside other pools or names, a provider gets only what it lists. No prompt may leave by a guess."""
        is_named = model and (self.models or any(pool.models for pool in pools))
        if not is_named and all(pool.provider for pool in pools):
            return pools
        return [pool for pool in pools if not pool.provider or self.lists(pool, model)]

    def fitting(self, pools: Sequence[PoolRoute], model: str) -> Sequence[PoolRoute]:
        """Finds the pools for a model: a lone pool, else those that list it, else those without a list."""
        if len(pools) == 1:
            return pools
        able = [
            pool
            for pool in pools
            if pool.replicas or pool.discovering or pool.fallback or pool.when_down == "wait"
        ]
        # Adding an empty pool changes no route, unless its requests would get another model's answers.
        if len(able) == 1 and not (model and self.facts(able[0]).models.takes_any_name):
            return able
        listing = [pool for pool in pools if not model or self.lists(pool, model)]
        if listing or self.is_starting(pools):
            return listing
        unlisted = [pool for pool in able if self.facts(pool).refuses_key or not self.has_models(pool)]
        # In these a replica that has never been up may have it, so they treat it as a model that is down.
        return unlisted or [p for p in able if self.facts(p).models.unheard and not self.up(p, model)]

    def remember(self, question: Question, targets: tuple[Target, ...]) -> None:
        if len(self.chosen) >= MAX_CHOSEN:
            self.chosen.clear()
        if len(question[0]) <= MAX_CHOSEN_PATH_LENGTH:
            self.chosen[question] = targets

    def is_starting(self, pools: Sequence[PoolRoute]) -> bool:
        """Says whether the pools' lists of models may still be incomplete."""
        states = (self.replicas[url].state for pool in pools for url in pool.replicas)
        return (
            not self.is_populated
            or any(pool.discovering for pool in pools)
            or ReplicaState.STARTING in states
        )

    def has_models(self, pool: PoolRoute) -> bool:
        return bool(pool.aliases or self.facts(pool).models.listed)

    def has_many_models(self, pool: PoolRoute) -> bool:
        return len(self.facts(pool).models.listed) > 1

    def lists(self, pool: PoolRoute, model: str) -> bool:
        return model in pool.aliases or bool(self.facts(pool).models.find(model))

    def facts(self, pool: PoolRoute) -> PoolFacts:
        if (facts := self._facts.get(pool.name)) is None:
            now = self.pools.get(pool.name) or PoolRoute()
            facts = self._facts[pool.name] = PoolFacts(
                [self.replicas[url] for url in now.replicas], now.models
            )
        return facts

    def engines_with_choice(self) -> list[Engine]:
        """Lists the fleet's engines, unless there is only one pool and one name that a request could mean."""
        if self._engines_with_choice is None:
            pools = self.pools.values()
            has_choice = len(pools) > 1 or any(pool.aliases or self.has_many_models(pool) for pool in pools)
            has_choice |= bool(self.models) or any(tenant.models for tenant in self.tenants.values())
            names = {info.engine for info in self.replicas.values()} if has_choice else ()
            self._engines_with_choice = [engine for engine in ENGINES if engine.name in names]
        return self._engines_with_choice

    def needs_prefiller(self, url: str) -> bool:
        info = self.replicas.get(url)
        return bool(info and info.role == DECODE and not engine_named(info.engine).decodes_alone)

    def up(self, pool: PoolRoute, model: str, *, prefilling: bool = False) -> list[str]:
        """Lists the URLs of the pool's replicas that are up and answer for the model, or prefill for it."""
        infos = (self.replicas[url] for url in (() if pool.drained else pool.replicas))
        up = {e.url: e for e in infos if e.state is ReplicaState.UP and (e.role == PREFILL) == prefilling}
        return self.facts(pool).models.who_may_serve(pool.aliases.get(model, model), up)

    def named(self, pool: PoolRoute, name: str) -> str | None:
        """Finds the URL of the pool's replica that has this name or URL."""
        key = None
        with suppress(ValueError):
            key = replica_key(replica_url(name))
        return next(
            (u for u in pool.replicas if self.replicas[u].name == name or replica_key(u) == key), None
        )

    def _with_known_replicas(self, pool: PoolRoute) -> PoolRoute:
        """Keeps the replicas that a new broker has not discovered yet. They may be needed until it grants."""
        if pool.discovering and (old := self.pools.get(pool.name)):
            return replace(pool, replicas=tuple(dict.fromkeys(pool.replicas + old.replicas)))
        return pool

    def _changed(self) -> None:
        self.version += 1
        self._facts.clear()
        self._engines_with_choice = None
        self.chosen.clear()


def _shared_replicas(pools: Iterable[PoolRoute], tenants: Sequence[TenantInfo]) -> set[str]:
    """Finds the replicas that tenants with different salts may use, through one pool or several."""
    everywhere = {tenant.cache_salt for tenant in tenants if not tenant.pools}
    by_pool: dict[str, set[int]] = {}
    for tenant in tenants:
        for name in tenant.pools:
            by_pool.setdefault(name, set()).add(tenant.cache_salt)
    shared: set[str] = set()
    salt_of: dict[str, int] = {}
    for pool in pools:
        for salt in [*islice(everywhere, 2), *islice(by_pool.get(pool.name, ()), 2)]:
            shared.update(url for url in pool.replicas if salt_of.setdefault(url, salt) != salt)
    return shared
