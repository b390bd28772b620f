"""Says when a request must end in a whole answer. Without this, a worker that always failed would pass.

A request has to succeed if its pool can serve it and nothing goes wrong, or if one thing goes wrong that the
manual promises to hide. Everything else is an excuse.
"""

import re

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
    MODEL,
    NOT_FETCHED,
    REJECTED,
    SILENCE,
    STALE,
    UNLISTED,
)

DRAWS_BEFORE_BAD_LUCK = 6


def excuse(world, client):
    """Gives a reason why the request may fail, or nothing if it must not."""
    plan, visits = client.plan, client.visits
    faulty = [visit for visit in visits if visit.fault]
    if client.has_left:
        return "its client left"
    if world.scenario.body_memory and (faulty or b"waiting_bodies_size" in client.body):
        return "memory for bodies is short"
    if plan.deadline_s and (faulty or not visits):
        return "its deadline may have passed"
    if plan.tenant and plan.tenant.burst and client.status in (200, 429) and not visits:
        earlier = [each for each in world.clients if each.sent_at <= client.ended_at]
        if len(earlier) > plan.tenant.burst:
            return "its tenant is over its rate"
    if any(_cannot_serve(replica, plan) for replica in _usable(world, plan)):
        return "a replica does not speak its API, or know the name of its model"
    if any(world.scenario.would_share_cache(each.plan, plan.route) for each in _usable(world, plan)):
        return "a replica would show it what other tenants have sent"
    if b"queue timer" in client.body and any(
        _hung_on_errand(each) for each in world.clients if each is not client
    ):
        return "another request held a slot for most of the queue timer, awaiting a silent replica"
    if not faulty:
        return _without_faults(world, client)
    if len(faulty) > 1:
        return "several things went wrong"
    return _after_one_fault(world, client, faulty[0])


def _without_faults(world, client):
    usable = _usable(world, client.plan)
    if sum(each.is_dead or each.is_drained for each in usable) > 1 and client.visits:
        return "it may have been moved to a replica that then went too"
    if any(visit.is_leg and visit.replica.plan.role == "both" for visit in client.visits):
        return ""  # Even a drain that moves streams must not break one.
    if any(each.plan.role != "both" and (each.is_dead or each.is_drained) for each in usable):
        return "half of a pair may have gone"
    pools = {pool.name: pool for pool in world.scenario.pools}
    has_lost = any(pools[each.plan.pool].waits and (each.is_dead or each.is_drained) for each in usable)
    if has_lost and len(pools) > 1 and b"queue timer" in client.body:
        return "it chose a pool that then went down, and whose requests are to wait"
    if any(_is_steady(world, each) for each in usable if each.plan.is_fallback or _has_model(each, client)):
        return ""
    is_awaited = (
        each.plan.joins_at and each.plan.role == "both" and not (each.is_dead or each.is_drained)
        for each in usable
        if _has_model(each, client)
    )
    if len(pools) == 1 and all(pool.waits for pool in pools.values()) and any(is_awaited):
        return ""
    return "no replica is up for it"


def _after_one_fault(world, client, visit):
    replica = visit.replica
    if replica.plan.is_fallback:
        return "nothing follows a fallback"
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
        if each is not replica and each.plan.build == replica.plan.build and not each.plan.is_fallback
    ]
    if not any(_is_steady(world, each) for each in twins):
        return "no other replica like it is up"
    if not visit.is_leg:
        return ""  # vLLM's decode replica computes the prompt itself.
    had = Answer()
    if visit.order.is_stream and visit.fault not in (BUSY, BROKEN, REJECTED, NOT_FETCHED):
        had = read_answer(visit.order.route, visit.sent, is_stream=True)
    if not had.has_content:
        is_retried = visit.fault in (DROP, EARLY_END, CRASH, BUSY) or (visit.fault == ABORT and not had.error)
        return "" if is_retried else "only some failures are retried"
    return _after_content(world, client, visit, had)


def _after_content(world, client, visit, had):
    build, order, wish = visit.replica.plan.build, visit.order, client.plan.wish
    later = client.visits[client.visits.index(visit) + 1 :]
    if not next(pool.resumes for pool in world.scenario.pools if pool.name == visit.replica.plan.pool):
        return "its pool does not resume"
    if any(each.replica.plan.build != build for each in later):
        return "it went on to a replica of another kind"
    if order.route == RESPONSES and wish.may_be_stored:
        if build.stores:
            return "its response would have been stored"
        if visit.replica.plan.role == "decode" and build.engine == SGLANG:
            return "a decode replica cannot show by itself that it stores nothing"
    has_all = had.is_whole and visit.fault != ABORT and not visit.sent.endswith((b"[DONE]", b"[DONE]\n"))
    if has_all or order.is_deterministic or not (had.text or had.calls):
        return ""
    obstacles = {
        "its engine cannot continue": build.engine == OLLAMA,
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


def _hung_on_errand(client):
    return any(visit.fault == SILENCE and not visit.is_leg for visit in client.visits)


def _usable(world, plan):
    pools = plan.tenant.pools if plan.tenant else ()
    return [each for each in world.replicas.values() if not pools or each.plan.pool in pools]


def _cannot_serve(replica, plan):
    engine = replica.author.engine
    if plan.wish.model == UNLISTED and not replica.author.serves(UNLISTED):
        return True
    return plan.route.startswith("/api/") and engine != OLLAMA


def _has_model(replica, client):
    return client.plan.wish.model == UNLISTED or replica.plan.build.model == MODEL


def _is_steady(world, replica):
    """Says whether it could serve a request from the start of the run to its end."""
    plan = replica.plan
    if plan.role == "prefill" or not _was_always_up(replica):
        return False
    prefillers = [
        each
        for each in world.replicas.values()
        if each.plan.pool == plan.pool and each.plan.role == "prefill"
    ]
    return plan.role == "both" or plan.build.engine != SGLANG or any(map(_was_always_up, prefillers))


def _was_always_up(replica):
    return not (replica.plan.joins_at or replica.is_dead or replica.is_drained)
