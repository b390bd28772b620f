"""Says when a request must end in a whole answer. Without this, a worker that always failed would pass.

A request has to succeed if its pool can serve it and nothing goes wrong, or if one thing goes wrong that the
manual promises to hide. Everything else is an excuse.
"""

import re

from capq.broker.core.tenants.accounts import KEPT_FROM_BATCH
from testbed.author import (
    COMPLETIONS,
    LLAMA_CPP,
    MESSAGES,
    OLLAMA,
    RESPONSES,
    SGLANG,
    Answer,
    read_answer,
    templates,
)
from tests.worker_simulation.scenario import (
    ABORT,
    BROKEN,
    BUSY,
    CRASH,
    CROWDED,
    DROP,
    EARLY_END,
    NOT_FETCHED,
    OF_PROVIDERS,
    PROVIDER,
    REFUSALS,
    REJECTED,
    SILENCE,
    STALE,
    TGI,
    UNKNOWN,
    UNLISTED,
)

DRAWS_BEFORE_BAD_LUCK = 6
_BREAKS = (DROP, CRASH)


def excuse(world, client):
    """Gives a reason why the request may fail, or nothing if it must not."""
    plan, visits = client.plan, client.visits
    faulty = [visit for visit in visits if visit.fault]
    if client.has_left:
        return "its client left"
    if not plan.may_ask:
        return "its tenant may not ask for its model"
    if world.scenario.body_memory and (faulty or b"waiting_bodies_size" in client.body):
        return "memory for bodies is short"
    was_misunderstood = any(visit.path == plan.route and not visit.order for visit in visits)
    if world.scenario.body_memory and was_misunderstood and b"no room to keep" in client.body:
        return "its body was dropped before a server asked for a chat, and it is told so"
    if plan.deadline_s and (faulty or was_misunderstood or not visits):
        return "its deadline may have passed"
    # It has its charge back while it pauses before a provider's next try, and then asks as a new request.
    is_new = not visits or (visits[-1].replica.plan.is_provider and b"over its rate" in client.body)
    if plan.tenant and plan.tenant.burst and client.status in (200, 429) and is_new:
        earlier = [each for each in world.clients if each.sent_at <= client.ended_at]
        if len(earlier) > plan.tenant.burst * (1 - KEPT_FROM_BATCH * plan.is_batch):
            return "its tenant is over its rate"
    if may_lack_budget(client) and client.refusals_for_budget:
        return "its tenant's budget is spent, or is reserved while it needs a fallback"
    if any(_cannot_serve(replica, plan) for replica in _usable(world, plan)):
        return "a replica does not speak its API, or know the name of its model"
    # A name's targets that cannot take a request are passed over.
    others = [each for each in able(world, plan) if is_steady(world, each)]
    others = others if world.scenario.is_listed(plan) and not faulty else []
    would_share = any(
        world.scenario.would_share_cache(each.plan, plan.route) for each in _usable(world, plan)
    )
    if would_share and not others:
        return "a replica would show it what other tenants have sent"
    is_inexpressible = "unheard_of" in plan.extra and _may_need_chat(world, plan)
    if is_inexpressible and all(each.plan.build.is_chat_only for each in others):
        return "a chat cannot express one of its fields"
    if b"queue timer" in client.body and any(
        _hung_on_errand(each) for each in world.clients if each is not client
    ):
        return "another request held a slot for most of the queue timer, awaiting a silent replica"
    if b"queue timer" in client.body and len(world.scenario.pools) > 1 and _awaits_lost_pool(world, client):
        return "it chose a pool that then went down, and whose requests are to wait"
    if not faulty:
        return _without_faults(world, client)
    if len(faulty) > 1:
        return "several things went wrong"
    return _after_one_fault(world, client, faulty[0])


def may_lack_budget(client):
    tenant = client.plan.tenant
    return bool(tenant and tenant.budget) and tenant.budget[1] < 10**12


def _without_faults(world, client):
    usable, having = _usable(world, client.plan), able(world, client.plan)
    if sum(each.is_dead or each.is_drained for each in usable) > 1 and client.visits:
        return "it may have been moved to a replica that then went too"
    if client.preemptions and any(_has_lost_replica(world, each.pool) for each, _ in client.acquires):
        return "it gave its slot back, and its pool lost a replica"
    if any(visit.is_leg and visit.replica.plan.role == "both" for visit in client.visits):
        return ""  # Even a drain that moves streams must not break one.
    if any(each.plan.role != "both" and (each.is_dead or each.is_drained) for each in usable):
        return "half of a pair may have gone"
    if any(is_steady(world, each) for each in usable if each.plan.is_fallback or each in having):
        return ""
    is_awaited = (
        each.plan.joins_at and each.plan.role == "both" and not (each.is_dead or each.is_drained)
        for each in usable
        if each in having
    )
    if [pool.waits for pool in world.scenario.pools] == [True] and any(is_awaited):
        return ""
    return "no replica is up for it"


def _after_one_fault(world, client, visit):
    replica = visit.replica
    if replica.plan.is_fallback:
        return "nothing follows a fallback"
    last_pool = client.acquires[-1][0].pool
    if last_pool != replica.plan.pool and _has_lost_replica(world, last_pool):
        return "it went on to a pool that then lost a replica"
    prefillers = {grant.prefill_replica for grant, _ in client.grants}
    earlier = (each for each in world.replicas.values() if each.plan.pool != replica.plan.pool)
    if any(each.is_dead and each.plan.url in prefillers for each in earlier):
        return "a prefill replica of another target had died under it"
    if visit.fault == SILENCE and visit.sent and visit.is_leg and not _is_framed(visit):
        return "half an answer that may have no events is held back only for a moment"
    if visit.is_leg and visit.fault != REJECTED and not (visit.follows_content or _had(visit).has_content):
        if _has_later_target(world, client, visit):
            return ""
        if replica.plan.is_provider and visit.fault in (DROP, BUSY, BROKEN) and is_steady(world, replica):
            return ""  # It is many servers, so it is asked again.
    pool = [each for each in world.replicas.values() if each.plan.pool == replica.plan.pool]
    if any(each.is_drained or (each.is_dead and each is not replica) for each in pool):
        return "its pool lost another replica"
    if visit.fault in (STALE, CROWDED) and not replica.is_dead:
        return ""
    if not visit.is_leg and not (replica.plan.role == "prefill" and replica.author.engine != SGLANG):
        return "an errand failed"
    twins = [
        each
        for each in pool
        if each is not replica and _is_alike(each, replica) and not each.plan.is_fallback
    ]
    if not any(is_steady(world, each) for each in twins):
        return "no other replica like it is up"
    if not visit.is_leg:
        return ""  # vLLM's decode replica computes the prompt itself.
    if replica.plan.engine == UNKNOWN and not visit.is_translation and visit.fault not in (BUSY, *_BREAKS):
        return "capq cannot tell how an unknown server ends a stream"
    if not (had := _had(visit)).has_content:
        is_retried = visit.fault in (*_BREAKS, EARLY_END, BUSY, *OF_PROVIDERS)
        is_retried |= visit.fault == ABORT and not had.error
        return "" if is_retried else "only some failures are retried"
    return _after_content(world, client, visit, had)


def _had(visit):
    """Reads what a leg's replica has sent of a stream."""
    if visit.order.is_stream and visit.fault not in (*REFUSALS, BROKEN, CROWDED, NOT_FETCHED):
        return read_answer(visit.order.route, visit.sent, is_stream=True)
    return Answer()


def _has_later_target(world, client, visit):
    """Says whether its name has a healthy target that it had not asked when a leg failed."""
    asked = {acquire.pool for acquire, at in client.acquires if at <= visit.at}
    later = (each for each in able(world, client.plan) if each.plan.pool not in asked)
    return world.scenario.is_listed(client.plan) and any(is_steady(world, each) for each in later)


def _is_alike(replica, other):
    return (replica.plan.build, replica.plan.engine) == (other.plan.build, other.plan.engine)


def _after_content(world, client, visit, had):
    build, order, wish = visit.replica.plan.build, visit.order, client.plan.wish
    later = client.visits[client.visits.index(visit) + 1 :]
    if not next(pool.resumes for pool in world.scenario.pools if pool.name == visit.replica.plan.pool):
        return "its pool does not resume"
    if not all(_is_alike(each.replica, visit.replica) for each in later):
        return "it went on to a replica of another kind"
    engine = visit.replica.plan.engine
    if engine == UNKNOWN and not (order.is_deterministic or visit.is_translation):
        return "it is sampled, and its engine is unknown"
    if order.route == RESPONSES and wish.may_be_stored:
        if build.stores or engine == PROVIDER:
            return "its response would have been stored"
        if visit.replica.plan.role == "decode" and build.engine == SGLANG:
            return "a decode replica cannot show by itself that it stores nothing"
    has_all = had.is_whole and visit.fault != ABORT and not visit.sent.endswith((b"[DONE]", b"[DONE]\n"))
    if has_all or order.is_deterministic or not (had.text or had.calls):
        return ""
    obstacles = {
        "its engine cannot continue": engine in (OLLAMA, UNKNOWN, TGI, PROVIDER),
        "its template cannot continue": build.template != templates.EXACT and order.route != COMPLETIONS,
        "a chat would not tell which stop string ended it": (
            build.engine == LLAMA_CPP and order.route == MESSAGES and order.stop_strings
        ),
        "it has more than text": had.calls or order.hides_reasoning,
        "its sampling depends on its output": order.is_json or order.is_penalized,
        "it has a field that capq does not know": client.plan.extra,
        "its parser may swallow the rest": build.swallows_brackets and order.has_tools,
        "a decode replica cannot count a prompt by itself": (
            order.route == RESPONSES and build.engine == SGLANG and visit.replica.plan.role != "both"
        ),
        "its last word must be written again, and it may begin in the mark of a thought": (
            build.thinks
            and (order.stop_strings or order.has_tools or wish.limit or had.text[-1:].isspace())
            and len(re.findall(r"\w+", had.text.rpartition(">")[2])) <= 2
        ),
        "no draw repeated its last word": sum(each.is_leg for each in later) >= DRAWS_BEFORE_BAD_LUCK,
    }
    return next((name for name, applies in obstacles.items() if applies), "")


def _awaits_lost_pool(world, client):
    """One queue timer covers all targets, so a wait at one leaves the next no time."""
    asked = {acquire.pool for acquire, _ in client.acquires}
    waiting = (pool for pool in world.scenario.pools if pool.waits and pool.name in asked)
    return any(_has_lost_replica(world, pool.name) for pool in waiting)


def _has_lost_replica(world, pool):
    return any(each.is_dead or each.is_drained for each in world.replicas.values() if each.plan.pool == pool)


def _is_framed(visit):
    """Says whether capq knows that a leg's answer comes as events."""
    return visit.order.is_stream and (visit.replica.plan.engine != UNKNOWN or visit.is_translation)


def _hung_on_errand(client):
    return any(visit.fault == SILENCE and not visit.is_leg for visit in client.visits)


def _usable(world, plan):
    """A name with targets does not use their pools' fallbacks."""
    pools, is_listed = {each.pool for each in world.scenario.targets_of(plan)}, world.scenario.is_listed(plan)
    replicas = (each for each in world.replicas.values() if each.plan.pool in pools)
    return [each for each in replicas if not (is_listed and each.plan.is_fallback)]


def able(world, plan):
    """Lists the replicas that a request may use, and that have its model."""
    models = {each.pool: each.model for each in world.scenario.targets_of(plan)}
    return [
        each
        for each in _usable(world, plan)
        if models[each.plan.pool] in (UNLISTED, each.plan.build.model)
        and not (each.plan.is_fallback or _cannot_serve(each, plan))
        and not world.scenario.would_share_cache(each.plan, plan.route)
    ]


def _may_need_chat(world, plan):
    has_only_chat = any(each.plan.build.is_chat_only for each in _usable(world, plan))
    return has_only_chat and plan.route in (MESSAGES, RESPONSES)


def _cannot_serve(replica, plan):
    engine = replica.plan.engine
    if plan.wish.model == UNLISTED and not replica.author.serves(UNLISTED):
        return True
    return plan.route.startswith("/api/") and engine != OLLAMA


def is_steady(world, replica):
    """Says whether it could serve a request from the start of the run to its end."""
    plan = replica.plan
    if plan.role == "prefill" or not _was_always_up(replica):
        return False
    visits = (visit for client in world.clients for visit in client.visits if visit.replica is replica)
    if any(visit.fault in OF_PROVIDERS for visit in visits):
        return False
    prefillers = [
        each
        for each in world.replicas.values()
        if each.plan.pool == plan.pool and each.plan.role == "prefill"
    ]
    return plan.role == "both" or plan.build.engine != SGLANG or any(map(_was_always_up, prefillers))


def _was_always_up(replica):
    return not (replica.plan.joins_at or replica.is_dead or replica.is_drained)
