"""The broker's Prometheus metrics. docs/monitoring.md lists them.

Labels hold only what the configuration, discovery and the replicas name, so clients cannot add series.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from importlib.metadata import version
from itertools import chain
from typing import Any

from prometheus_client import PROCESS_COLLECTOR, generate_latest

from capq.broker.core import FleetView
from capq.broker.observe.exposition import Family, labelled, pieces_of
from capq.broker.observe.observer import Observer
from capq.engines.engine import EngineLoad
from capq.protocol.enums import ReplicaState

_STATES = [state for state in ReplicaState if state is not ReplicaState.UNSPECIFIED]
# A replica has each of these series only if its engine tells the figure.
_READINGS: list[tuple[str, str, Callable[[EngineLoad], float | None]]] = [
    (
        "engine_waiting",
        "Requests that wait inside it.",
        lambda load: sum(load.waiting) if load.waiting else None,
    ),
    ("kv_use", "The part of its KV memory in use.", lambda load: load.kv_use),
    ("preemptions_total", "Requests that it has preempted.", lambda load: load.preemptions),
]


def metrics_text(observer: Observer) -> Iterator[bytes]:
    """Yields the page in small pieces, so that the caller can let the broker work between them.

    A standby tells only of itself, so that a sum over all brokers counts nothing twice.
    """
    fleet = observer.fleet()
    families: Iterable[Family] = list(_broker(observer, fleet))
    if not observer.core.is_standby:
        lagging = {url for pool in fleet.pools for url in observer.lags(pool)}
        # These are made one by one, since listing their subjects takes time too.
        of_replicas = _replicas(fleet, lagging)
        families = chain(
            families,
            _store(observer),
            _pools(observer, fleet),
            of_replicas,
            _turns(fleet),
            _batches(observer, fleet),
            _tenants(fleet),
            _targets(fleet),
        )
    for family in families:
        yield from pieces_of(family)
    yield generate_latest(PROCESS_COLLECTOR)


def _broker(observer: Observer, fleet: FleetView) -> Iterator[Family]:
    family = _families("capq_broker", [], [([], observer.core)])
    yield family("leader", "1 if it leads, 0 if it is a standby.", lambda core: not core.is_standby)
    yield family("recovering", "1 in the recovery window.", lambda core: core.recovering)
    yield family("sessions", "Workers and clients.", lambda _: fleet.sessions)
    yield _numbers("capq_build_info", "Its version.", ["version"], [([_version()], 1)])


def _store(observer: Observer) -> Iterator[Family]:
    family = _families("capq_store", [], [([], store)] if (store := observer.store()) else [])
    yield family("up", "1 if it works, 0 if it fails or is lost.", lambda it: not it.trouble)
    yield family("unstored_requests", "Requests whose usage waits for it.", lambda it: it.unstored_requests)


def _pools(observer: Observer, fleet: FleetView) -> Iterator[Family]:
    family = _families("capq_pool", ["pool"], [([pool.name], pool) for pool in fleet.pools])
    troubles = observer.discovery_troubles
    yield family("in_flight", "Requests that hold a slot.", lambda pool: pool.in_flight)
    yield family("waiting", "Requests in the queue.", lambda pool: pool.waiting)
    yield family("capacity", "Capacity of those up and not asleep.", lambda pool: pool.capacity)
    yield family("longest_wait_seconds", "Age of the oldest waiter.", lambda pool: pool.longest_wait_s)
    meaning = "Waiters whose conversations need a place in its caches."
    yield family("in_line", meaning, lambda pool: pool.in_line)
    meaning = "By what share its conversations have outgrown its caches."
    yield family("cache_shortfall", meaning, lambda pool: pool.cache_shortfall)
    yield family("grants_total", "Slots granted.", lambda pool: pool.grants)
    yield family("refusals_total", "Acquires refused, timeouts included.", lambda pool: pool.refusals)
    yield family("timeouts_total", "Waiters whose queue timer ran out.", lambda pool: pool.timeouts)
    yield family("discovery_failing", "1 while discovery fails.", lambda pool: bool(troubles.get(pool.name)))
    meaning = "From a request's arrival to its grant."
    yield family("queue_wait_seconds", meaning, lambda pool: pool.queue_waits, "histogram")
    meaning = "From a streamed request's arrival to its first token."
    yield family("time_to_first_token_seconds", meaning, lambda pool: pool.first_tokens, "histogram")
    if not observer.core.recovering:
        meaning = "Replicas that its load needs at `target_use`."
        yield family("wanted_replicas", meaning, lambda pool: observer.wanted_replicas(pool) or 0)
        wanted = [
            ([each.name, role], n)
            for each in fleet.pools
            for role, n in observer.wanted_by_role(each).items()
        ]
        yield _numbers("capq_role_wanted_replicas", "The same for each role.", ["pool", "role"], wanted)
    states = {pool.name: Counter(each.state for each in pool.replicas) for pool in fleet.pools}
    counts = [([name, state.name.lower()], states[name][state]) for name in states for state in _STATES]
    yield _numbers("capq_pool_replicas", "Its replicas, by state.", ["pool", "state"], counts)


def _replicas(fleet: FleetView, lagging: set[str]) -> Iterator[Family]:
    family = _families("capq_replica", ["replica"], [([each.url], each) for each in fleet.replicas])
    yield family("up", "1 if it takes requests.", lambda each: each.state is ReplicaState.UP)
    yield family("in_flight", "Requests that hold one of its slots.", lambda each: each.ordinary_in_flight)
    yield family("capacity", "Its capacity.", lambda each: each.capacity)
    meaning = "The estimated time of the prefill that it has yet to do."
    yield family("pending_prefill_seconds", meaning, lambda each: each.pending_prefill_s)
    yield family(
        "prompt_tokens_total", "Prompt tokens, by its counters or usage.", lambda each: each.prompt_tokens
    )
    yield family("cached_tokens_total", "Those that came from its cache.", lambda each: each.cached_tokens)
    yield family(
        "failures_total", "Requests that it failed, refused or never got.", lambda each: each.failures
    )
    # This has only a sum and a count, since buckets would more than double the series of a large fleet.
    meaning = "From a streamed request's grant to its first token."
    yield family(
        "time_to_first_token_seconds",
        meaning,
        lambda each: (each.first_tokens, each.first_token_sum_s),
        "summary",
    )
    yield family("stalled", "1 if its engine has requests and makes no tokens.", lambda each: each.is_stalled)
    yield family(
        "lagging", "1 if it is up, but silent or far slower than its peers.", lambda each: each.url in lagging
    )
    yield family("capacity_learned", "1 if its capacity was learned.", lambda each: each.learned_slots > 0)
    yield family("ejected_models", "Models that are out on it.", lambda each: len(each.ejected_models))
    for suffix, meaning, read in _READINGS:
        values = (([each.url], read(load)) for each in fleet.replicas if (load := each.shown_load))
        told = [(labels, value) for labels, value in values if value is not None]
        yield _numbers(f"capq_replica_{suffix}", meaning, ["replica"], told)
    members = [
        ([each.url, pool, each.facts.engine, each.zone, each.role], 1)
        for each in fleet.replicas
        for pool in each.pools
    ]
    names = ["replica", "pool", "engine", "zone", "role"]
    yield _numbers("capq_replica_info", "1 for each of its pools.", names, members)


def _turns(fleet: FleetView) -> Iterator[Family]:
    labels = ["replica", "device"]
    turns = [([each.url, turn.device], turn) for each in fleet.replicas if (turn := each.turn)]
    family = _families("capq_replica", labels, turns)
    yield family("awake", "1 if it is its turn on its device.", lambda turn: turn.phase == "awake")
    yield family("wakes_total", "Times that it was woken.", lambda turn: turn.wakes)
    timed = [(values, turn.wake_s) for values, turn in turns if turn.wake_s is not None]
    yield _numbers("capq_replica_wake_seconds", "What it usually takes to wake.", labels, timed)
    pools = [pool for pool in fleet.pools if turns and any(each.turn for each in pool.replicas)]
    family = _families("capq_pool", ["pool"], [([pool.name], pool) for pool in pools])
    yield family("awaiting_turn", "Waiters whose replicas all sleep.", lambda pool: pool.awaiting_turn)


def _batches(observer: Observer, fleet: FleetView) -> Iterator[Family]:
    family = _families("capq_pool_batch", ["pool"], [([pool.name], pool) for pool in fleet.pools])
    yield family("in_flight", "Batch requests that hold a slot.", lambda pool: pool.batch_in_flight)
    yield family("waiting", "Batch requests that wait for one.", lambda pool: pool.batch_waiting)
    yield family("preemptions_total", "Slots that they were asked to give back.", lambda it: it.preemptions)
    running = [each for each in observer.core.views.batches.listed(fleet.at) if each.status == "in_progress"]
    left = sum(max(0, each.total - each.completed - each.failed) for each in running)
    yield _numbers("capq_batches_in_progress", "Batches that frontends run.", [], [([], len(running))])
    yield _numbers("capq_batches_lines_left", "The lines that those have yet to do.", [], [([], left)])


def _tenants(fleet: FleetView) -> Iterator[Family]:
    family = _families("capq_tenant", ["tenant"], [([each.name], each) for each in fleet.tenants])
    yield family("in_flight", "Its requests that hold a slot.", lambda each: each.in_flight)
    yield family("waiting", "Its requests in a queue.", lambda each: each.waiting)
    yield family("rate_limited_total", "Its requests that were over a rate.", lambda each: each.rate_limited)
    budgets = [
        ([each.name, "spend" if budget.is_money else "tokens", budget.per], budget)
        for each in fleet.tenants
        if (budget := each.budget)
    ]
    family = _families("capq_tenant_budget", ["tenant", "unit", "per"], budgets)
    yield family("limit", "Its budget for a period.", lambda budget: budget.limit)
    yield family("spent", "What it has spent in this period.", lambda budget: budget.spent)
    usages = [([each.name, model], usage) for each in fleet.tenants for model, usage in each.usage.items()]
    family = _families("capq_tenant", ["tenant", "model"], usages)
    yield family("requests_total", "Its requests that a replica worked on.", lambda usage: usage.requests)
    yield family("prompt_tokens_total", "Tokens of its prompts.", lambda usage: usage.prompt_tokens)
    yield family("cached_tokens_total", "Those that came from a cache.", lambda usage: usage.cached_tokens)
    yield family("output_tokens_total", "Tokens of its answers.", lambda usage: usage.output_tokens)


def _targets(fleet: FleetView) -> Iterator[Family]:
    targets = [([each.name, each.route.pool, each.route.model], each) for each in fleet.targets]
    family = _families("capq_target", ["name", "pool", "model"], targets)
    yield family("served_total", "Requests that it served.", lambda each: each.served)
    yield family("failed_total", "Requests that it could not take, or failed.", lambda each: each.failed)
    yield family("overflowed_total", "Requests that did not wait for it.", lambda each: each.overflowed)
    yield family(
        "prompt_tokens_total", "Tokens of the prompts that it served.", lambda each: each.prompt_tokens
    )
    yield family("output_tokens_total", "Tokens of its answers.", lambda each: each.output_tokens)
    yield family("answer_seconds_total", "From each grant to the answer's end.", lambda each: each.answer_s)
    meaning = "From a streamed request's arrival to its first token."
    yield family("time_to_first_token_seconds", meaning, lambda each: each.first_tokens, "histogram")


def _families(
    prefix: str, labels: list[str], subjects: Iterable[tuple[Sequence[str], Any]]
) -> Callable[..., Family]:
    """Returns a maker of families that have the same subjects."""
    shared = labelled(labels, subjects)
    return lambda suffix, meaning, *rest: Family(f"{prefix}_{suffix}", meaning, shared, *rest)


def _numbers(
    name: str, meaning: str, labels: list[str], numbers: Iterable[tuple[Sequence[str], float]]
) -> Family:
    """Makes a family whose subjects are its values."""
    return Family(name, meaning, labelled(labels, numbers), float)


@cache
def _version() -> str:
    return version("capq")
