"""The promises of a worker. Each rule has a name, by which a mutant is expected to be caught.

exception        The loop saw none, and no traceback was logged.
hangs            Every request ends.
malformed        An answer has the form of its API.
cut short        An answer is whole, or ends in an error that its SDK raises on.
wrong answer     One run of the model could have written a whole answer, for the request as it was sent.
                 On a server that has only chat, that is for the chat which means the same.
wrong ending     Its finish is that run's.
wrong usage      Its usage is that run's, and it has one only if it asked.
not stored       A response that its engine would have stored can be fetched.
gave up          A request fails only if it has an excuse. liveness.py has the excuses.
edited body      A replica gets the client's request, but for the documented edits.
wrong prompt     A decode replica fetches the prompt of its own request.
shared cache     No tenant can find another's prompts in a cache, unless they have the same salt.
begun on fallback, forbidden pool, forbidden model
left the fleet   No prompt reaches a provider unless its tenant's `pools` names that.
leaked key       No replica gets a tenant's key. A provider gets its own key, no client's credentials, and
                 only a few headers. Nobody else gets that key, and no client learns of the account.
engine's field   A provider gets none.
during a pause   No request is sent to a provider that has asked for a pause, once the broker can know that.
wrong pool       `x-capq-pool` names the pool that served.
waits too long   A request does not wait much past `max_wait` while a later target is free.
paid for a wait  Batch work goes to no provider while an earlier target is up and has not failed it.
not repeatable   Only unstreamed batch work is preempted.
wrong canary     All turns of a conversation draw the same target.
late             No replica first gets a request after its deadline.
wrong patience   The broker is told when a client will give up, if that has said so.
outlives client  No replica goes on working for a client that has left.
over capacity    No replica runs more requests than its capacity.
over rate        A tenant gets no more answers than its rate allows, wherever they come from.
charged wrongly  A tenant's usage counts each request that an engine took, once, and no other. It has the
                 tokens of its one answer, as far as engines got with that.
rate differs     What a tenant's buckets have lost is its usage.
stored wrongly   The store gets what is charged, at the price of the model that served, and so do the budgets.
log differs      The access log has the tokens that are stored.
over budget      A budget is passed by at most one request, and by those that needed more than one lease.
left over        No slot, lease, reservation, connection, body or computed prompt remains.
"""

import math
from dataclasses import dataclass, field
from fnmatch import fnmatch

from capq.protocol.enums import RefusalReason
from capq.protocol.messages import RESUMING_PRIORITY
from testbed.author import (
    CHAT,
    COMPLETIONS,
    LLAMA_CPP,
    MESSAGES,
    RESPONSES,
    SGLANG,
    VLLM,
    Answer,
    Malformed,
    read_answer,
)
from tests.worker_simulation import liveness
from tests.worker_simulation.clients import SECRET
from tests.worker_simulation.replicas import ACCOUNT, MAX_TRIES
from tests.worker_simulation.scenario import (
    ABORT,
    BROKEN,
    BUSY,
    CRASH,
    CROWDED,
    DROP,
    REFUSALS,
    STALE,
    UNKNOWN,
)

SLACK_S = 0.05  # For bytes on their way.
OVERDUE_S = 0.1  # The broker may notice so late that a wait has been too long.
UNSEEN_S = 0.05  # Every toy engine writes several tokens in this time.
_TOKENS = ("prompt_tokens", "cached_tokens", "output_tokens")
_LIMITS = {"max_tokens", "max_completion_tokens", "max_output_tokens"}
_HANDOVER_FIELDS = {"kv_transfer_params", "bootstrap_host", "bootstrap_port", "bootstrap_room"}
_TENANT_FIELDS = ("cache_salt", "cache_prompt", "verbose", "stream_options")
_SAMPLING_FIELDS = ("temperature", "top_k")
_ENGINE_FIELDS = {"cache_salt", "cache_prompt", "verbose", "priority", "include_reasoning", *_HANDOVER_FIELDS}
_HEADERS_FOR_PROVIDERS = {
    *(b"host", b"content-type", b"content-length", b"accept-encoding"),
    *(b"authorization", b"x-api-key", b"x-request-id"),
}


class Violation(Exception):
    def __init__(self, rule, detail):
        super().__init__(f"{rule}: {detail}")
        self.rule = rule


@dataclass
class Verdict:
    """How one request has ended."""

    client: object
    answer: Answer
    is_whole: bool = False
    usages: list = field(default_factory=list)  # Those of the runs that could have written it.
    had_to_succeed: bool = False


def leftovers(world):
    """Counts all that should be gone once the clients are."""
    session, services = world.worker.driver.session, world.worker.services
    connections = [each for replica in world.replicas.values() for each in replica.connections]
    return {
        "slots": sum(replica.in_flight for replica in world.fleet.replicas),
        "waiters": sum(pool.waiting for pool in world.fleet.pools),
        "requests of tenants": sum(each.in_flight + each.waiting for each in world.fleet.tenants),
        "reservations": sum(each.reserved for each in world.budgets.values()),
        "leases": len(session.running) + len(session.waiting),
        "bytes of bodies": services.bodies.held_bytes,
        "exchanges": len(services.exchanges),
        "connections of clients": len(world.worker.server.connections),
        "runs on replicas": sum(each.is_running for each in connections),
        "connections to replicas": world.has_idled * sum(not c.transport.is_closing() for c in connections),
    }


def check(world, left):
    """Raises Violation. Else it gives a verdict for each client."""
    for trouble in world.troubles:
        cause = trouble if isinstance(trouble, Exception) else None
        raise Violation("exception", repr(trouble)) from cause
    verdicts = []
    for client in world.clients:
        try:
            tries = max(len(client.visits), len(client.acquires))
            _require(tries <= MAX_TRIES, "hangs", "it is tried again and again")
            for visit in client.visits:
                _check_visit(client, visit)
            _check_patience(client)
            _check_pauses(world, client)
            _check_wait(world, client)
            _check_batch(world, client)
            _check_draw(world, client)
            verdicts.append(_judge(world, client))
        except Violation as violation:
            violation.add_note(f"That is client {client.plan.number}.")
            raise
    for tenant in world.fleet.tenants:
        own = [each for each in verdicts if each.client.plan.tenant.name == tenant.name]
        _check_tenant(tenant, own)
        _check_buckets(tenant, *world.buckets[tenant.name])
        _check_stored(world, tenant)
    _check_log(world)
    for plan in (each for each in world.scenario.tenants if each.budget):
        _check_budget(world, plan)
    went_well = all(each.is_whole and not any(v.fault for v in each.client.visits) for each in verdicts)
    if went_well and not any(replica.is_dead for replica in world.replicas.values()):
        left["computed prompts"] = sum(len(replica.kept) for replica in world.replicas.values())
    _require(not any(left.values()), "left over", {name: count for name, count in left.items() if count})
    return verdicts


def _require(condition, rule, detail):
    if not condition:
        raise Violation(rule, detail)


def _check_patience(client):
    leaves_at = client.sent_at + min(client.plan.deadline_s or math.inf, client.timeout_s)
    for acquire, at in client.acquires:
        told_at = at - acquire.waited_s + (acquire.patience_s or math.inf)
        is_right = math.isclose(told_at, max(at, leaves_at), abs_tol=SLACK_S)
        _require(is_right or acquire.priority == RESUMING_PRIORITY, "wrong patience", acquire.patience_s)


# Which target it got.


def _check_pauses(world, client):
    """A request that had its slot before the broker could know may still go."""
    for visit in (each for each in client.visits if each.pause_s and each.sent.endswith(b"}}")):
        heard_at = visit.ended_at + visit.replica.latency_s
        if client.has_left or client.ended_at < heard_at:
            continue
        for grant, at in (each for other in world.clients for each in other.grants):
            is_early = heard_at + 0.001 < at < visit.ended_at + visit.pause_s
            _require(not (is_early and grant.replica == visit.replica.plan.url), "during a pause", grant)


def _check_wait(world, client):
    if not (world.scenario.is_listed(client.plan) and client.acquires) or liveness.may_lack_budget(client):
        return
    if any(each.plan.is_batch for each in world.clients if each is client or each.preemptions):
        return  # Batch work waits by design, and a slot that is asked back is worth a moment.
    targets, asked_at = world.scenario.targets_of(client.plan), client.acquires[0][1]
    ended_at = client.grants[0][1] if client.grants else client.ended_at
    for place, target in enumerate(targets):
        may_be_passed = any(each.weight for each in targets[: place + 1])
        earlier = {*targets[:place], *(each for each in targets if may_be_passed and each.weight)} - {target}
        if all(each.max_wait is not None for each in earlier) and _is_free(world, client, target.pool):
            most_s = sum(each.max_wait + OVERDUE_S for each in earlier) + SLACK_S
            detail = f"{ended_at - asked_at:.3f} s, though {target.pool} was free"
            _require(ended_at - asked_at <= most_s, "waits too long", detail)


def _check_batch(world, client):
    plan = client.plan
    may_be_preempted = plan.is_batch and not plan.wish.is_stream
    _require(may_be_preempted or not client.preemptions, "not repeatable", plan)
    if plan.is_batch and client.visits and client.visits[0].replica.plan.is_provider:
        first = client.acquires[0][0].pool
        own = [each for each in liveness.able(world, plan) if each.plan.pool == first]
        could_serve = any(liveness.is_steady(world, each) and not each.plan.is_provider for each in own)
        has_failed = any(each.is_dead for each in world.replicas.values()) or len(client.grants) > 1
        _require(has_failed or not could_serve, "paid for a wait", f"though {first} was up")


def _is_free(world, client, pool):
    """Says whether one replica of a pool had a slot for a request all along. A refusal lowers its limit."""
    full = {
        visit.replica for each in world.clients for visit in each.visits if visit.fault in (BUSY, CROWDED)
    }
    others = [grant for each in world.clients if each is not client for grant, _ in each.grants]
    return any(
        liveness.is_steady(world, replica)
        and sum(grant.replica == replica.plan.url for grant in others) < replica.plan.capacity
        for replica in liveness.able(world, client.plan)
        if (replica.plan.pool, replica.plan.role) == (pool, "both") and replica not in full
    )


def _check_draw(world, client):
    scenario = world.scenario
    may_be_turned_away = any(
        scenario.would_share_cache(each, client.plan.route) for each in scenario.replicas
    )
    if scenario.is_listed(client.plan) and not may_be_turned_away:
        turns = [each for each in world.clients if each.plan.conversation == client.plan.conversation]
        pools = {each.acquires[0][0].pool for each in turns if each.acquires}
        _require(len(pools) <= 1, "wrong canary", pools)


def _check_label(client):
    """A stream names the pool where it began, unless its head had to go before that was known."""
    legs = [each for each in client.visits if each.is_leg and each.fault not in (*REFUSALS, BROKEN)]
    pools = [each.replica.plan.pool.encode() for each in (legs if client.plan.wish.is_stream else legs[-1:])]
    named = client.headers.get(b"x-capq-pool")
    _require(named in pools or (not named and client.body.startswith(b":")), "wrong pool", named)


# What the client got.


def _judge(world, client):
    _require(client.done.done(), "hangs", "its answer never ended")
    _require(ACCOUNT.encode() not in client.body, "leaked key", client.body)
    verdict = Verdict(client, answer := _read(client))
    if _has_failure_of_fallback(client, answer):
        return verdict
    verdict.is_whole = answer.is_whole
    if answer.is_whole:
        verdict.usages = _check_answer(client, answer)
        _check_label(client)
    elif client.status == 200 and client.plan.wish.is_stream and not client.has_left:
        _require(answer.error, "cut short", f"it has no error event, and ends in {client.body[-120:]}")
    elif not client.has_left:
        _require(client.status, "cut short", "it got no answer at all")
    verdict.had_to_succeed = not liveness.excuse(world, client)
    if verdict.had_to_succeed:
        _require(answer.is_whole, "gave up", f"{client.status} {answer.error or client.body[-300:]}")
    return verdict


def _has_failure_of_fallback(client, answer):
    """capq does not know a fallback's engine, or how that ends a stream. So it may pass on what came."""
    last = next((visit for visit in reversed(client.visits) if visit.is_leg), None)
    is_unknown = last and (last.replica.plan.is_fallback or last.replica.plan.engine == UNKNOWN)
    if not (is_unknown and last.fault and client.status == 200) or last.is_translation:
        return False
    if answer.error or not client.is_complete:  # Every SDK raises on a connection that breaks.
        return not answer.is_whole
    sent = read_answer(client.plan.route, last.sent, is_stream=client.plan.wish.is_stream)
    is_as_sent = (sent.text, sent.calls, sent.finish) == (answer.text, answer.calls, answer.finish)
    seems_over = (
        not sent.has_content or read_answer(client.plan.route, last.sent + b"\n\n", is_stream=True).finish
    )
    may_pass = last.fault == ABORT or (seems_over and not answer.is_whole)
    return is_as_sent and may_pass


def _read(client):
    is_stream = client.plan.wish.is_stream
    if client.status != 200 or not (is_stream or client.is_complete):
        return Answer()
    try:
        return read_answer(client.plan.route, client.body, is_stream=is_stream)
    except Malformed as error:
        raise Violation("malformed", error) from None


def _check_answer(client, answer):
    """Finds the runs that could have written a whole answer, and gives their usages."""
    plan = client.plan
    starts = _starts(client)
    runs = [(author, run) for author, start in starts for run in _runs_like(author, start, starts, answer)]
    _require(runs, "wrong answer", (answer.reasoning, answer.text, answer.calls, answer.finish))
    ended = [(author, run) for author, run in runs if _ends_like(plan.route, author.engine, run, answer)]
    told = answer.finish, answer.stop_string, answer.last_event
    _require(ended, "wrong ending", f"{told}, not {runs[0][1].finish, runs[0][1].stop_string}")

    usages = [run.usage for _, run in ended]
    is_optional = plan.route in (CHAT, COMPLETIONS) and plan.wish.is_stream and not plan.wish.wants_usage
    is_unasked = plan.route == COMPLETIONS and any(author.engine == LLAMA_CPP for author, _ in starts)
    allowed = [None, *usages] if is_optional and is_unasked else [None] if is_optional else usages
    _require(answer.usage in allowed, "wrong usage", f"{answer.usage}, not {allowed}")

    last = [visit for visit in client.visits if visit.is_leg][-1].replica.author
    others = (visit.replica.author for visit in client.visits if visit.replica.author is not last)
    is_lost = any(answer.id in author.stored for author in others)
    _require(not is_lost, "not stored", f"{answer.id} was to be stored by a replica that did not finish it")
    return usages


def _meant_for(replica, plan, *, is_translation):
    """Gives the route and the request that a server is to run. A provider knows `top_k` only in Messages."""
    route, document = (CHAT, plan.chat) if is_translation else (plan.route, plan.document)
    unknown = _ENGINE_FIELDS | ({"top_k"} if route != MESSAGES else set()) if replica.is_provider else ()
    return route, {name: value for name, value in document.items() if name not in unknown}


def _starts(client):
    """Lists each kind of server that it has met, with the runs that it may have asked of that."""
    starts = {}
    for visit in client.visits:
        replica, author = visit.replica.plan, visit.replica.author
        # A chat may also continue a stream that began in the client's own API.
        may_be_own = not (visit.is_translation and replica.build.is_chat_only and not _has_own_api(client))
        for is_translation in [False] * may_be_own + [True] * visit.is_translation:
            meant = _meant_for(replica, client.plan, is_translation=is_translation)
            starts[replica.build, replica.is_provider, is_translation] = author, author.start(*meant)
    return list(starts.values())


def _has_own_api(client):
    return any(visit.is_leg and visit.path == client.plan.route for visit in client.visits)


def _runs_like(author, start, starts, answer):
    """Allows for thoughts that were broken off before the answer began again, as a client may see them."""
    reasoning = answer.reasoning
    # A translated call that ran out of tokens before its arguments gets empty ones.
    calls = [(name, "" if arguments == "{}" else arguments) for name, arguments in answer.calls]
    for place in range(len(reasoning) + 1):
        if place and (place == len(reasoning) or not _are_thoughts(reasoning[:place], starts)):
            continue
        if runs := author.runs_like(start, reasoning[place:], answer.text, calls):
            # A run that repeats the broken thought must not be shown again from its start.
            return [] if place and reasoning[place:].startswith(reasoning[:place].strip()) else runs
    return []


def _are_thoughts(text, starts):
    """Says whether a text is the starts of one or more thoughts."""
    for _, start in starts:
        for run in start.search(lambda run: not run.raw_text and text.startswith(run.reasoning)):
            rest = text[len(run.reasoning) :].removeprefix("\n\n")  # A chat has no other mark for that.
            if run.reasoning and (not rest or _are_thoughts(rest, starts)):
                return True
    return False


def _ends_like(route, engine, run, answer):
    if route != run.order.route:  # It is translated, and only some engines' chats name a stop string.
        stop_string = run.stop_string if engine in (VLLM, SGLANG) else None
        is_incomplete = answer.last_event != "completed" or run.finish != "length"
        return is_incomplete and (answer.finish, answer.stop_string) == (run.finish, stop_string)
    if route == RESPONSES and run.finish == "length":
        if engine == LLAMA_CPP:  # It says that the response is complete.
            return True
        return answer.finish == "length" and (engine != SGLANG or answer.last_event != "completed")
    return answer.finish == run.finish and (route != MESSAGES or answer.stop_string == run.stop_string)


# What the replicas got.


def _check_visit(client, visit):
    plan, replica = client.plan, visit.replica.plan
    where = f"{replica.name} at {visit.at:.4f}"
    scenario, headers = visit.replica.world.scenario, str(visit.headers)
    is_allowed = any(each.pool == replica.pool for each in scenario.targets_of(plan))
    _require(is_allowed, "left the fleet" if replica.is_provider else "forbidden pool", where)
    _require(plan.may_ask, "forbidden model", where)
    _require(not (plan.tenant and plan.tenant.key in headers), "leaked key", where)
    for pool in (each for each in scenario.pools if each.key):
        _require((pool.key in headers) == (pool.name == replica.pool), "leaked key", f"{where} got {headers}")
    if replica.is_provider:
        is_discreet = visit.headers.keys() <= _HEADERS_FOR_PROVIDERS and SECRET not in headers
        _require(is_discreet, "leaked key", f"{where} got {headers}")
        fields = _ENGINE_FIELDS.intersection(visit.document or ())
        _require(not fields, "engine's field", f"{where} got {fields}")
    if visit.method == "POST":
        _require(visit.document, "edited body", f"{where} got no JSON")
    if not visit.order:
        return
    _check_body(client, visit, where)
    _check_cache(plan, visit, where)
    _require(visit.fetched_prompt in (None, visit.order.prompt), "wrong prompt", where)
    _require(visit.others_open < replica.capacity or visit.fault == STALE, "over capacity", where)
    _require(not (replica.is_fallback and visit.follows_content), "begun on fallback", where)
    if plan.deadline_s and visit is client.visits[0]:
        _require(visit.at <= client.sent_at + plan.deadline_s + SLACK_S, "late", where)
    if client.has_left:
        _require(visit.ended_at <= client.ended_at + SLACK_S, "outlives client", where)


def _check_cache(plan, visit, where):
    scenario, replica = visit.replica.world.scenario, visit.replica.plan
    if plan.wish.question in str(visit.document):
        _require(not scenario.would_share_cache(replica, visit.path), "shared cache", where)
        if replica.engine == LLAMA_CPP:
            is_uncached = visit.document.get("cache_prompt") is False
            _require(is_uncached == scenario.is_shared(replica), "shared cache", where)


def _check_body(client, visit, where):
    plan, got, replica = client.plan, visit.document, visit.replica.plan
    (route, own), engine = _meant_for(replica, plan, is_translation=visit.is_translation), replica.engine
    if plan.wish.question not in str(got):
        _require(not visit.is_leg, "edited body", f"{where} got another prompt")
        return  # It is capq's own request.
    is_fallback, targets = replica.is_fallback, visit.replica.world.scenario.targets_of(plan)
    model = next(each.model for each in targets if each.pool == replica.pool)
    _require(got.get("model") == model, "edited body", f"{where} got the model {got.get('model')}")
    needs_query = visit.is_leg and not (visit.is_translation or replica.is_provider)
    _require(visit.target.endswith(plan.query) or not needs_query, "edited body", f"{where} lost the query")
    if engine in (VLLM, SGLANG) and plan.tenant and not is_fallback:
        _require(got.get("cache_salt"), "edited body", f"{where} got no salt")
    if engine == VLLM and not is_fallback:
        _require("from-the-client" not in str(got), "edited body", f"{where} got a router's field")

    if visit.replica.plan.role == "both":
        handed = {name: got[name] for name in _HANDOVER_FIELDS if got.get(name) not in (None, own.get(name))}
        _require(not handed, "edited body", f"{where} got {handed}, and is in no handover")

    free = {"model", *_HANDOVER_FIELDS, *(_TENANT_FIELDS if plan.tenant else ())}
    if visit.follows_content:  # It may continue an empty text.
        free |= {"stream_options", *_LIMITS}
    if not visit.is_leg:
        free |= {"stream", "stream_options", "store", *_LIMITS}
    names = own.keys() | got.keys()
    if visit.is_continuation_of(plan):  # Its answer shows whether its prompt and its limit are right.
        names = set(_SAMPLING_FIELDS)
    elif visit.is_translation:  # A chat has several ways to say one thing.
        is_same = visit.order.prompt == visit.replica.author.start(route, own).order.prompt
        may_continue = visit.follows_content and _has_own_api(client)
        _require(
            is_same or may_continue or not visit.is_leg,
            "edited body",
            f"{where} got a chat with another prompt",
        )
        free |= {"messages", "tools"}
    if visit.is_translation and any(each.replica.plan.is_provider for each in client.visits):
        free |= {"priority", "top_k"}  # A stream that began there goes on as the chat that it began as.
    changed = sorted(name for name in names - free if got.get(name) != own.get(name))
    _require(not changed, "edited body", f"{where} got other {changed}")


# What the tenant paid.


def _was_taken(client):
    """Says whether an engine took the request. It gives None where capq could not tell."""
    runs = [visit for visit in client.visits if visit.order]
    if any(map(_has_surely_run, runs)):
        return True
    # A request that was ended from outside may have been on its way, or so may its refusal.
    was_ended = client.has_left or b"_timeout" in client.body or b"waiting_bodies_size" in client.body
    was_heard = all(visit.fault in REFUSALS and visit.sent and not was_ended for visit in runs)
    return False if was_heard and (runs or not client.visits) else None


def _has_surely_run(visit):
    is_waiting_for_prompt = visit.document.get("bootstrap_room") and visit.is_leg and not visit.sent
    looks_stale = visit.fault in (STALE, DROP, CRASH) and not visit.sent
    return not (visit.fault in REFUSALS or is_waiting_for_prompt or looks_stale)


def _cost(verdict):
    """Gives the least and the most that a request may cost, in requests, prompt tokens and output tokens."""
    client, plan = verdict.client, verdict.client.plan
    if verdict.is_whole:
        return [
            (1, *(pick(usage[side] for usage in verdict.usages) for side in (0, 1))) for pick in (min, max)
        ]
    if (was_taken := _was_taken(client)) is False:
        return (0, 0, 0), (0, 0, 0)
    prompts = (len(visit.order.prompt) for visit in client.visits if visit.order)
    prompt = max(len(str(plan.document)) // 2, *prompts, 0)  # Its estimate, or an engine's count.
    if plan.wish.is_stream:
        output = sum(visit.tokens for visit in client.visits if visit.is_leg)
    else:
        # Until its 404 has come, a server that lacks the API seems to be at work.
        may_have_run = any(visit.is_leg or visit.path == plan.route for visit in client.visits)
        output = plan.wish.limit or math.inf if may_have_run else 0
    if client.was_refused_last and not client.has_left:  # Its run was thrown away, and it got no other.
        return (0, 0, 0), (0, 0, 0)
    sure = int(bool(was_taken))
    has_output = verdict.answer.has_content or any(map(_wrote_unseen, client.visits))
    return (sure, sure, int(has_output)), (1, prompt, output)


def _wrote_unseen(visit):
    """Says whether an engine was long at work on an unstreamed answer, of which capq never got a byte."""
    is_long = visit.ended_at - visit.at > UNSEEN_S
    is_unstreamed = visit.is_leg and visit.order and not visit.order.is_stream
    has_told_error = visit.fault in (BROKEN, CROWDED)  # Its head says so before its body is sent.
    return is_unstreamed and _has_surely_run(visit) and is_long and not (visit.sent or has_told_error)


def _check_tenant(tenant, verdicts):
    if verdicts and (burst := verdicts[0].client.plan.tenant.burst):
        answers = sum(each.answer.has_content or each.is_whole for each in verdicts)
        _require(answers <= burst, "over rate", f"{answers} answers for a burst of {burst}")
    costs = [_cost(each) for each in verdicts]
    for place, name in enumerate(("requests", "prompt_tokens", "output_tokens")):
        counted = sum(getattr(each, name) for each in tenant.usage.values())
        least, most = (sum(cost[end][place] for cost in costs) for end in (0, 1))
        detail = f"{tenant.name} has {counted} {name}, not {least} to {most}"
        _require(least <= counted <= most, "charged wrongly", detail)


def _check_stored(world, tenant):
    lines = [each for each in world.stored if each.tenant == tenant.name]
    for model in {*tenant.usage, *(each.model for each in lines)}:
        for name in ("requests", *_TOKENS):
            stored = sum(getattr(each, name) for each in lines if each.model == model)
            charged = getattr(tenant.usage.get(model), name, 0)
            _require(stored == charged, "stored wrongly", f"{stored} {name} of {model}, not {charged}")
    for line in lines:
        price = _tokens(line) if fnmatch(line.model, world.scenario.priced) else 0
        _require(line.spend == price, "stored wrongly", line)
    tally, stored = world.budgets[tenant.name].tally, (sum(map(_tokens, lines)), sum(e.spend for e in lines))
    _require((tally.tokens, tally.spend) == stored, "stored wrongly", f"{tally.spend}, not {stored}")


def _check_log(world):
    for tenant in {each.tenant for each in (*world.stored, *world.log.lines)}:
        stored, logged = (
            [sum(getattr(each, name) for each in lines if each.tenant == tenant) for name in _TOKENS]
            for lines in (world.stored, world.log.lines)
        )
        _require(stored == logged, "log differs", f"{tenant!r} has {logged} there, and {stored} stored")


def _check_budget(world, plan):
    """Between two leases of one request, another may take its reservation."""
    unit, limit = plan.budget
    lines = [each for each in world.stored if each.tenant == plan.name]
    spent = sum(each.spend if unit == "spend" else _tokens(each) for each in lines)
    costs = {int(each.request_id): _tokens(each) for each in world.log.lines if each.tenant == plan.name}
    again = sum(costs.pop(each.plan.number, 0) for each in world.clients if _was_tried_again(each))
    most = limit and limit + again + max(costs.values(), default=0)
    _require(spent <= most, "over budget", f"{plan} has spent {spent}")
    for client in world.clients:
        if RefusalReason.INSUFFICIENT_QUOTA in client.refusals_for_budget and client.plan.tenant == plan:
            _require(spent >= limit, "gave up", f"client {client.plan.number} is refused at {spent}")


def _was_tried_again(client):
    return bool(client.grants) and client.acquires[-1][0].lease != client.grants[0][0].lease


def _tokens(line):
    return line.prompt_tokens + line.output_tokens


def _check_buckets(tenant, requests, tokens, minutes):
    """Each bucket earns one in a minute, and the usage has each request's tokens rounded."""
    totals = tenant.usage.values()
    count = sum(each.requests for each in totals)
    used = sum(each.prompt_tokens + each.output_tokens for each in totals)
    _require(count - minutes <= requests <= count + 0.01, "rate differs", f"{requests} requests, not {count}")
    _require(abs(tokens - used) <= minutes + count, "rate differs", f"{tokens} tokens, not {used}")
