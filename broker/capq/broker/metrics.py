"""The broker's Prometheus metrics. docs/monitoring.md lists them.

Labels hold only what the configuration, discovery and the replicas name, so clients cannot add series.
A scrape runs on the broker's loop, so the text is written straight from the core.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from importlib.metadata import version
from itertools import accumulate
from typing import TypeVar

from prometheus_client import PROCESS_COLLECTOR, generate_latest

from capq.broker.autoscaling import wanted_replicas
from capq.broker.core.broker import Broker
from capq.broker.core.ledger import Replica, capacity_up
from capq.broker.core.timings import BOUNDS_S, Timings
from capq.broker.inspection.status import waiting_by_tenant
from capq.protocol.messages import ReplicaState

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_Subject = TypeVar("_Subject")
_STATES = [state for state in ReplicaState if state is not ReplicaState.UNSPECIFIED]


def metrics_text(core: Broker, now: float) -> bytes:
    """A standby tells only of itself, so that a sum over all brokers counts nothing twice."""
    families = list(_broker(core))
    if not core.is_standby:
        families += (*_pools(core, now), *_replicas(core, now), *_tenants(core))
    return "".join(families).encode(errors="replace") + generate_latest(PROCESS_COLLECTOR)


def _broker(core: Broker) -> Iterator[str]:
    family = _families("capq_broker", {"": core})
    yield family("leader", "1 if it leads, 0 if it is a standby.", lambda core: not core.is_standby)
    yield family("recovering", "1 in the recovery window.", lambda core: core.recovering)
    yield family("sessions", "Workers and clients.", lambda core: len(core.sessions))
    yield _families("capq", {_labels(version=_version()): 1})("build_info", "Its version.", int)


def _pools(core: Broker, now: float) -> Iterator[str]:
    pools = {_labels(pool=name): pool for name, pool in core.fleet.pools.items()}
    family = _families("capq_pool", pools)
    yield family("in_flight", "Requests that hold a capacity token.", lambda pool: len(pool.running))
    yield family("waiting", "Requests in the queue.", lambda pool: len(pool.waiting))
    yield family("capacity", "Capacity of the replicas that are up.", lambda pool: capacity_up(pool.replicas))
    yield family("longest_wait_seconds", "Age of the oldest waiter.", lambda pool: pool.longest_wait_s(now))
    yield family("grants_total", "Tokens granted.", lambda pool: pool.grants)
    yield family("refusals_total", "Acquires refused, timeouts included.", lambda pool: pool.refusals)
    yield family("timeouts_total", "Waiters whose queue timer ran out.", lambda pool: pool.timeouts)
    yield family("discovery_failing", "1 while discovery fails.", lambda pool: bool(pool.discovery_trouble))
    yield _histograms(
        "capq_pool_queue_wait_seconds",
        "From a request's arrival to its grant.",
        {labels: pool.queue_waits for labels, pool in pools.items()},
    )
    yield _histograms(
        "capq_pool_time_to_first_token_seconds",
        "From a streamed request's arrival to its first token.",
        {labels: pool.first_tokens for labels, pool in pools.items()},
    )
    if not core.recovering:
        yield family("wanted_replicas", "Replicas that its load needs at `target_use`.", wanted_replicas)
    states = {name: Counter(each.state for each in pool.replicas) for name, pool in core.fleet.pools.items()}
    counts = {_labels(pool=name, state=s.name.lower()): states[name][s] for name in states for s in _STATES}
    yield _families("capq_pool", counts)("replicas", "Its replicas, by state.", int)


def _replicas(core: Broker, now: float) -> Iterator[str]:
    replicas = {_labels(replica=each.url): each for each in core.fleet.replicas.values()}
    family = _families("capq_replica", replicas)
    yield family("up", "1 if it takes requests.", lambda each: each.state is ReplicaState.UP)
    yield family("in_flight", "Requests that hold one of its tokens.", lambda each: len(each.leases))
    yield family("capacity", "Its capacity.", lambda each: each.capacity)
    yield family(
        "pending_prefill_seconds",
        "The estimated time of the prefill that it has yet to do.",
        lambda each: _pending_prefill_s(core, each, now),
    )
    yield family("prompt_tokens_total", "Prompt tokens, by the answers' usage.", lambda r: r.prompt_tokens)
    yield family("cached_tokens_total", "Those that came from its cache.", lambda r: r.cached_tokens)
    yield family("failures_total", "Requests that it failed, refused or never got.", lambda r: r.failures)
    yield _summaries(
        "capq_replica_time_to_first_token_seconds",
        "From a streamed request's grant to its first token.",
        {labels: each.first_tokens for labels, each in replicas.items()},
    )
    members = {
        _labels(replica=each.url, pool=pool.name, engine=each.facts.engine, zone=each.zone): 1
        for each in replicas.values()
        for pool in each.pools
    }
    yield _families("capq_replica", members)("info", "1 for each of its pools.", int)


def _tenants(core: Broker) -> Iterator[str]:
    waiting = waiting_by_tenant(core)
    family = _families("capq_tenant", {_labels(tenant=each.name): each for each in waiting})
    yield family("in_flight", "Its requests that hold a capacity token.", lambda a: len(a.open) - waiting[a])
    yield family("waiting", "Its requests in a queue.", lambda account: waiting[account])
    yield family("rate_limited_total", "Its requests that were over a rate.", lambda a: a.rate_limited)
    usages = {_labels(tenant=a.name, model=model): usage for a in waiting for model, usage in a.usage.items()}
    used = _families("capq_tenant", usages)
    yield used("requests_total", "Its requests that a replica worked on.", lambda usage: usage.requests)
    yield used("prompt_tokens_total", "Tokens of its prompts.", lambda usage: usage.prompt_tokens)
    yield used("cached_tokens_total", "Those that came from a cache.", lambda usage: usage.cached_tokens)
    yield used("output_tokens_total", "Tokens of its answers.", lambda usage: usage.output_tokens)


def _pending_prefill_s(core: Broker, replica: Replica, now: float) -> float:
    pools = replica.pools if replica.leases else ()
    return max((core.placement.pending_prefill(replica, pool, now)[1] for pool in pools), default=0.0)


def _families(
    prefix: str, subjects: Mapping[str, _Subject]
) -> Callable[[str, str, Callable[[_Subject], float]], str]:
    """Returns a writer of families that have one sample for each subject, under its labels."""

    def family(suffix: str, meaning: str, value: Callable[[_Subject], float]) -> str:
        name, kind = f"{prefix}_{suffix}", "counter" if suffix.endswith("_total") else "gauge"
        samples = "".join([f"{name}{labels} {float(value(each))}\n" for labels, each in subjects.items()])
        return _head(name, meaning, kind) + samples

    return family


def _histograms(name: str, meaning: str, subjects: Mapping[str, Timings]) -> str:
    lines = [_head(name, meaning, "histogram")]
    for labels, timings in subjects.items():
        for bound, count in zip((*BOUNDS_S, "+Inf"), accumulate(timings.counts), strict=True):
            lines.append(f'{name}_bucket{labels[:-1]},le="{bound}"}} {count}\n')
        lines.append(_totals(name, labels, timings))
    return "".join(lines)


def _summaries(name: str, meaning: str, subjects: Mapping[str, Timings]) -> str:
    """Only a sum and a count: buckets would more than double the series of a large fleet."""
    return _head(name, meaning, "summary") + "".join([_totals(name, *each) for each in subjects.items()])


def _totals(name: str, labels: str, timings: Timings) -> str:
    return f"{name}_sum{labels} {timings.sum_s}\n{name}_count{labels} {sum(timings.counts)}\n"


def _head(name: str, meaning: str, kind: str) -> str:
    return f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n"


def _labels(**labels: str) -> str:
    return "{" + ",".join([f'{name}="{_escaped(value)}"' for name, value in labels.items()]) + "}"


def _escaped(value: str) -> str:
    return value.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")


@cache
def _version() -> str:
    return version("capq")
