"""The rules of `capq check`. An error would fail requests or the start; a warning may be intended."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from capq.broker.core import PoolView, ReplicaView
from capq.cli.check.providers import about_pool
from capq.cli.check.survey import Socket, Survey
from capq.config.models import ModelConfig
from capq.config.pools import DEFAULT_CAPACITY, PoolConfig
from capq.config.schema import Config
from capq.config.tenants import TenantConfig
from capq.engines import engine_named
from capq.engines.models import ModelNames, matches
from capq.net.addresses import is_loopback, replica_key
from capq.process.preflight import (
    broker_host_obstacles,
    exposed_secrets,
    frontend_obstacles,
    store_obstacles,
    unguarded_ports,
)
from capq.protocol.messages import DECODE, PREFILL

MAX_NAMED = 5


class Finding(NamedTuple):
    level: Literal["error", "warning"]
    text: str


def abbreviate(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:MAX_NAMED]) + (f" and {len(names) - MAX_NAMED} more" * (len(names) > MAX_NAMED))


def in_settings(config: Config) -> Iterator[Finding]:
    broker = config.broker
    yield from (Finding("error", text) for text in unguarded_ports(config))
    yield from (Finding("error", text) for text in exposed_secrets(config, has_frontend=True))
    yield from (Finding("error", text) for text in store_obstacles(config))
    is_shared = not is_loopback(broker.host or "127.0.0.1")
    if is_shared and broker.insecure and not broker.checks_callers:
        yield Finding("warning", f"anyone who can reach the broker on {broker.host} controls the fleet")
    is_for_one_part = config.frontend.model_fields_set or broker.model_fields_set - {"token"}
    if not (config.pools or is_for_one_part):
        yield Finding("warning", "there is no pool, so nothing would be served; is the file empty?")
    pools = {name.lower() for name in config.pools}  # As a URL would spell them.
    for name, pool in config.pools.items():
        for text in (
            *_about_replica_list(pool, is_shared),
            *_about_names(pool, pools),
            *about_pool(name, config),
        ):
            yield Finding("warning", f"pool {name}: {text}")
    yield from (Finding("warning", text) for text in _about_devices(config))
    for name, model in config.models.items():
        yield from (Finding("warning", f"model {name}: {text}") for text in _about_targets(model, config))
    for name, tenant in config.tenants.items():
        yield from (Finding("warning", f"tenant {name}: {text}") for text in _about_tenant(tenant, config))


def _about_devices(config: Config) -> Iterator[str]:
    members: dict[str, set[str]] = defaultdict(set)
    for replica in (each for pool in config.pools.values() for each in pool.replicas if each.device):
        members[replica.device].add(replica_key(replica.url))
    for device, urls in members.items():
        if len(urls) == 1:
            yield f"device {device}: only {min(urls)} names it, so nothing takes turns; is it misspelled?"


def _about_tenant(tenant: TenantConfig, config: Config) -> Iterator[str]:
    if unknown := [pool for pool in tenant.pools if pool not in config.pools]:
        yield f"there is no pool {abbreviate(unknown)}"
    has_other_way_in = config.broker.has_store or config.issuers or config.frontend.tenant_header
    if not (tenant.all_key_hashes or has_other_way_in):
        yield "it has no key, and there is no store to keep one, so only callers of the broker can use it"
    is_money = tenant.budget and tenant.budget.spend is not None
    if is_money and not any(each.input or each.cached or each.output for each in config.prices.values()):
        yield "its budget is of money, but no model costs any, so it limits nothing; set `prices`"


def _about_targets(model: ModelConfig, config: Config) -> Iterator[str]:
    if unknown := [each.pool for each in model.targets if each.pool not in config.pools]:
        yield f"there is no pool {abbreviate(unknown)}"
    weighted = [each for each in model.targets if each.weight is not None]
    if len(weighted) == 1 and weighted[0].weight:
        yield "only one target has a `weight`, so nothing is drawn; give the other a weight too"
    if model.targets[-1].max_wait is not None and model.targets[-1] not in weighted:
        yield "its last target has a `max_wait`, but there is no next one to go on to"


def _about_replica_list(pool: PoolConfig, is_shared: bool) -> Iterator[str]:
    if not (pool.replicas or pool.discovery or pool.fallback or pool.models):
        yield "it has no `replicas` and no `discovery`"
    counts = Counter(replica_key(replica.url) for replica in pool.replicas)
    if repeated := [key for key, count in counts.items() if count > 1]:
        yield f"listed more than once, and counted once: {abbreviate(repeated)}"
    direct = [r.url for r in pool.replicas if not (r.advertised_address or r.proxy or pool.proxy)]
    if is_shared and (local := [url for url in direct if is_loopback(urlsplit(url).hostname or "")]):
        yield f"a frontend on another host would look on its own host for {abbreviate(local)}"


def _about_names(pool: PoolConfig, pools: set[str]) -> Iterator[str]:
    """Finds the names that are valid, but cannot mean what they seem to."""
    urls = {"fallback": [pool.fallback or ""], "replicas": [replica.url for replica in pool.replicas]}
    for key, listed in urls.items():
        for url in listed:
            if (host := url.removeprefix("http://")) in pools:
                yield f"`{key}` takes servers, so {host} is the host of {url} there, and not the pool {host}"
    paths = {
        "route_prefix": [pool.route_prefix],
        "free_paths": pool.free_paths,
        "allow_paths": pool.allow_paths,
    }
    for key, names in (paths | {"aliases": [*pool.aliases, *pool.aliases.values()]}).items():
        if starred := [name for name in names if "*" in name]:
            yield f"`{key}` takes no wildcard, so {abbreviate(starred)} matches only a name with a real *"
    for alias, model in pool.aliases.items():
        if pool.aliases.get(model, model) != model:
            yield f"the alias {alias} stands for {model}, which is not looked up again as an alias"


def on_this_host(config: Config) -> Iterator[Finding]:
    for text in (*broker_host_obstacles(config), *frontend_obstacles(config, has_remote_broker=True)):
        yield Finding("error", text)


def in_fleet(survey: Survey) -> Iterator[Finding]:
    if survey.election_failure:
        yield Finding("error", f"the election cannot be held: {survey.election_failure}")
    # Replicas come before pools, since a dead one can make its pool's aliases and roles look wrong.
    urls: dict[Finding, list[str]] = defaultdict(list)  # Replicas with the same fault share one line.
    for replica in survey.fleet.replicas:
        for finding in _about_replica(replica):
            urls[finding].append(replica.url)
        if obstacle := survey.obstacles_to_sleep.get(replica.url):
            urls[Finding("error", f"it cannot share its device: {obstacle}")].append(replica.url)
    yield from (Finding(level, f"{abbreviate(each)}: {text}") for (level, text), each in urls.items())
    for pool in survey.fleet.pools:
        name, discovery = pool.name, pool.settings.discovery
        if name in survey.discovery_failures:
            yield Finding("error", f"pool {name}: discovery failed: {survey.discovery_failures[name]}")
        elif discovery and not discovery.registration and not pool.replicas:
            yield Finding("warning", f"pool {name}: discovery finds no replica")
        yield from _about_models(pool)
        yield from _about_roles(pool)
    yield from _about_aliased_hosts(survey)


def in_targets(config: Config, survey: Survey) -> Iterator[Finding]:
    """Finds the targets and the declared models that the replicas of their pool do not list."""
    listed = {
        pool.name: ModelNames(each.facts for each in pool.replicas if each.facts.models)
        for pool in survey.fleet.pools
    }
    wanted = [(f"pool {name}", name, model) for name, pool in config.pools.items() for model in pool.models]
    for name, entry in config.models.items():
        for target in (each for each in entry.targets if each.pool in listed):
            model, settings = target.model or name, config.pools[target.pool]
            if "*" not in model:
                wanted.append((f"model {name}", target.pool, settings.aliases.get(model, model)))
            elif cause := _about_wildcard(name, settings, listed[target.pool]):
                yield Finding("warning", f"model {name}: pool {target.pool} {cause}")
    for subject, pool, model in wanted:
        if (names := listed[pool]).listed and not names.find(model):
            cause = f"no replica of pool {pool} lists {model}; they list {abbreviate(sorted(names.listed))}"
            yield Finding("warning", f"{subject}: {cause}")


def _about_wildcard(name: str, pool: PoolConfig, names: ModelNames) -> str:
    served = sorted({*names.listed, *pool.models})
    if not served or any(matches(name, each) for each in (*served, *pool.aliases)):
        return ""
    return f"lists nothing that matches; give the target a `model`, such as {abbreviate(served)}"


def in_prices(config: Config, survey: Survey) -> Iterator[Finding]:
    """Finds the prices that no request would be charged, as far as the pools tell their models."""
    served: set[str] = set()  # A target that passes on the client's name adds a wildcard.
    for pool in survey.fleet.pools:
        settings = pool.settings
        names = {model for each in pool.replicas for model in each.facts.models}.union(settings.models)
        if not (names or settings.provider):
            return  # It may serve any name.
        served |= names.union(settings.aliases.values())
    for name, entry in config.models.items():
        served.update(target.model or name for target in entry.targets)
    for priced in config.prices:
        if priced != "*" and not any(matches(priced, each) or matches(each, priced) for each in served):
            cause = "no pool lists that model and no target names it, and a price is of the model that serves"
            known = f"; those are {abbreviate(sorted(served))}" if served else ""
            yield Finding("warning", f"price {priced}: {cause}{known}")


def in_shared_caches(config: Config, survey: Survey) -> Iterator[Finding]:
    """Says what tenants lose on the replicas that they share, so that their cached prompts stay apart."""
    salts: dict[str, set[str]] = defaultdict(set)  # By replica, since several pools may list one.
    for pool in survey.fleet.pools:
        own = {
            tenant.cache_salt or f"\0{name}"
            for name, tenant in config.tenants.items()
            if not tenant.pools or pool.name in tenant.pools
        }
        for replica in pool.replicas:
            salts[replica.url] |= own
    urls: dict[str, list[str]] = defaultdict(list)
    for replica in survey.fleet.replicas:
        if len(salts[replica.url]) > 1 and (loss := _loss_if_shared(replica)):
            urls[loss].append(replica.url)
    for loss, each in urls.items():
        cause = f"tenants with different salts share it, so they get {loss}"
        advice = "give them the same `cache_salt`, or replicas of their own"
        yield Finding("warning", f"{abbreviate(each)}: {cause}; {advice}")


def _loss_if_shared(replica: ReplicaView) -> str:
    """Says what tenants with different salts lose on a replica.

    It leaves out the few routes that even a current vLLM or SGLang cannot salt, or every fleet would warn.
    """
    facts = replica.facts
    if facts.caches_nothing or not (cache := engine_named(facts.engine).prompt_cache):
        return ""
    if cache.since.keys() <= set(facts.unsalted_routes):
        return "403 shared_cache on every route that generates"
    if facts.unsalted_routes:
        return f"403 shared_cache on {abbreviate(facts.unsalted_routes)} from this version of {facts.engine}"
    if not cache.keeps_own_hits:
        return "no cache hits, and 403 shared_cache on a route that cannot do without the cache"
    return ""


def _about_replica(replica: ReplicaView) -> Iterator[Finding]:
    facts = replica.facts
    if not replica.is_passing:
        hint = "; it may still be loading its model" if replica.is_loading else ""
        yield Finding("warning" if replica.drained else "error", replica.detail + hint)
    elif replica.load and replica.load.is_asleep and not replica.access.device:
        yield Finding("warning", replica.detail)
    elif facts.refuses_key:
        if {"authorization", "x-api-key"}.isdisjoint(replica.access.headers):
            yield Finding("warning", "it wants a key; set `api_key`, or capq cannot read its models")
        else:
            yield Finding("error", "it does not accept its `api_key`")
    elif replica.configured_capacity > facts.capacity > 0:
        cause = f"capacity {replica.configured_capacity} is above the engine's {facts.capacity} slots"
        yield Finding("warning", f"{cause}, so the rest would wait inside it")
    elif not (replica.configured_capacity or facts.capacity or facts.engine or facts.models):
        yield Finding(
            "warning", f"it does not tell its capacity, so it gets {DEFAULT_CAPACITY}; set `capacity`"
        )


def _about_models(pool: PoolView) -> Iterator[Finding]:
    counts = Counter(model for replica in pool.replicas for model in replica.facts.models)
    # Those that take turns on a device are meant to differ.
    listing = [replica for replica in pool.replicas if replica.facts.models and not replica.access.device]
    alike = Counter(model for replica in listing for model in replica.facts.models)
    if rare := [f"{model} ({n} of {len(listing)})" for model, n in alike.items() if n < len(listing)]:
        yield Finding("warning", f"pool {pool.name}: not every replica lists {abbreviate(rare)}")
    for alias, model in pool.settings.aliases.items():
        if counts and model not in counts:
            cause = f"the alias {alias} stands for {model}, which no replica lists"
            yield Finding("error", f"pool {pool.name}: {cause}; they list {abbreviate(counts)}")


def _about_roles(pool: PoolView) -> Iterator[Finding]:
    roles = {replica.role for replica in pool.replicas}
    if roles == {PREFILL}:
        yield Finding("error", f"pool {pool.name}: it has only prefill replicas, so none can answer")
    elif DECODE in roles and PREFILL not in roles:
        is_stuck = any(not engine_named(each.facts.engine).decodes_alone for each in pool.replicas)
        yield Finding("error" if is_stuck else "warning", f"pool {pool.name}: it has no prefill replica")
    for replica in pool.replicas:
        facts, engine = replica.facts, engine_named(replica.facts.engine)
        if replica.role == PREFILL and replica.is_passing and not engine.handover:
            yield Finding(
                "error", f"{replica.url}: capq knows no handover for its engine, so it gets no request"
            )
        elif not engine.decodes_alone and replica.role != facts.role:
            yield Finding("error", f"{replica.url}: its engine was not started for the role {replica.role}")


def _about_aliased_hosts(survey: Survey) -> Iterator[Finding]:
    urls: dict[Socket, list[str]] = defaultdict(list)
    for replica in survey.fleet.replicas:
        for socket in survey.sockets.get(replica.url, ()):
            urls[socket].append(replica.url)
    for same in dict.fromkeys(abbreviate(each) for each in urls.values() if len(each) > 1):
        yield Finding("warning", f"{same}: they have one address; one server would get the capacity of each")
