"""The warnings of `capq check` about hosted APIs and keys. None shows a key."""

from __future__ import annotations

import re
from collections.abc import Iterator
from ipaddress import ip_address
from urllib.parse import urlsplit

from capq.config.pools import PoolConfig, ReplicaConfig
from capq.config.schema import Config
from capq.net.credentials import has_credential

_API_HOST = re.compile(
    r"api\.(openai\.com|anthropic\.com|mistral\.ai|groq\.com|together\.(ai|xyz)|fireworks\.ai|deepseek\.com"
    r"|x\.ai|cerebras\.ai|cohere\.(ai|com)|deepinfra\.com|perplexity\.ai)"
    r"|openrouter\.ai|generativelanguage\.googleapis\.com|.+\.openai\.azure\.com"
)
_PRIVATE_ENDINGS = (".local", ".localhost", ".internal", ".svc", ".lan", ".corp", ".home.arpa")
_LITELLM_VARIABLE = re.compile(r"os\.environ/(\w+)")


def about_pool(name: str, config: Config) -> Iterator[str]:
    pool = config.pools[name]
    for key in dict.fromkeys([pool.api_key, *(each.api_key for each in pool.replicas)]):
        if variable := _LITELLM_VARIABLE.fullmatch(key or ""):
            yield f"the `api_key` {key} is sent as it is written; for the variable, write ${{{variable[1]}}}"
    if pool.provider:
        yield from _about_provider(name, config)
    elif url := next((each.url for each in pool.replicas if _looks_hosted(each, name, config)), ""):
        yield f"{url} looks like a hosted API; without `provider: true`, tenants may use it by default"


def _about_provider(name: str, config: Config) -> Iterator[str]:
    pool = config.pools[name]
    if config.tenants and all(name not in each.pools for each in config.tenants.values()):
        yield "it is a provider, and no tenant's `pools` names it"
    if not (pool.api_key or pool.tls.cert or all(map(_has_key, pool.replicas))):
        yield "it is a provider, and has no `api_key`; it gets neither the client's nor that of `defaults`"
    for replica in pool.replicas:
        if replica.url.endswith("/chat/completions"):
            base = replica.url.removesuffix("/chat/completions")
            yield f"capq adds each request's route to {replica.url}; write {base}"


def _looks_hosted(replica: ReplicaConfig, name: str, config: Config) -> bool:
    """Says whether a replica has a provider's host, or is a later target with its own key and domain."""
    if _API_HOST.fullmatch(host := _host(replica)):
        return True
    has_own_key = _has_key(replica) or config.pools[name].api_key not in (None, config.defaults.api_key)
    if not (has_own_key and replica.url.startswith("https://") and _is_public(host)):
        return False
    first_pools = [
        config.pools.get(model.targets[0].pool) or PoolConfig()
        for model in config.models.values()
        if any(each.pool == name for each in model.targets[1:])
    ]
    own_domains = {_domain(_host(each)) for pool in first_pools for each in pool.replicas}
    return bool(first_pools) and _domain(host) not in own_domains


def _has_key(replica: ReplicaConfig) -> bool:
    return bool(replica.api_key) or has_credential(replica.headers)


def _host(replica: ReplicaConfig) -> str:
    return urlsplit(replica.url).hostname or ""


def _domain(host: str) -> str:
    return ".".join(host.split(".")[-2:])


def _is_public(host: str) -> bool:
    try:
        return ip_address(host).is_global
    except ValueError:
        return "." in host and not host.endswith(_PRIVATE_ENDINGS)
