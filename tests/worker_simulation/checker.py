"""The promises of a worker. Each rule has a name, by which a mutant is expected to be caught.

exception        The loop saw none, and no traceback was logged.
hangs            Every request ends.
malformed        An answer has the form of its API.
cut short        An answer is whole, or ends in an error that its SDK raises on.
wrong answer     One run of the model could have written a whole answer, for the request as it was sent.
wrong ending     Its finish is that run's.
wrong usage      Its usage is that run's, and it has one only if it asked.
not stored       A response that its engine would have stored can be fetched.
gave up          A request fails only if it has an excuse. liveness.py has the excuses.
edited body      A replica gets the client's request, but for the documented edits.
wrong prompt     A decode replica fetches the prompt of its own request.
shared cache     No tenant can find another's prompts in a cache, unless they have the same salt.
begun on fallback, forbidden pool, leaked key
late             No replica first gets a request after its deadline.
wrong patience   The broker is told when a client will give up, if that has said so.
outlives client  No replica goes on working for a client that has left.
over capacity    No replica runs more requests than its capacity.
over rate        A tenant gets no more answers than its rate allows, wherever they come from.
charged wrongly  A tenant's usage counts each request that an engine took, once, and no other. It has the
                 tokens of its one answer, as far as engines got with that.
rate differs     What a tenant's buckets have lost is its usage.
left over        No slot, lease, connection, body or computed prompt remains.
"""

import math
from dataclasses import dataclass, field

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
from tests.worker_simulation.scenario import ABORT, ALIAS, BUSY, CRASH, DROP, MODEL, REJECTED, STALE

SLACK_S = 0.05  # For bytes on their way.
UNSEEN_S = 0.05  # Every toy engine writes several tokens in this time.
_LIMITS = {"max_tokens", "max_completion_tokens", "max_output_tokens"}
_HANDOVER_FIELDS = {"kv_transfer_params", "bootstrap_host", "bootstrap_port", "bootstrap_room"}
_TENANT_FIELDS = ("cache_salt", "cache_prompt", "verbose", "stream_options")
_SAMPLING_FIELDS = ("temperature", "top_k")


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
            for visit in client.visits:
                _check_visit(client, visit)
            _check_patience(client)
            verdicts.append(_judge(world, client))
        except Violation as violation:
            violation.add_note(f"That is client {client.plan.number}.")
            raise
    for tenant in world.fleet.tenants:
        own = [each for each in verdicts if each.client.plan.tenant.name == tenant.name]
        _check_tenant(tenant, own)
        _check_buckets(tenant, *world.buckets[tenant.name])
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


# What the client got.


def _judge(world, client):
    _require(client.done.done(), "hangs", "its answer never ended")
    verdict = Verdict(client, answer := _read(client))
    if _has_failure_of_fallback(client, answer):
        return verdict
    verdict.is_whole = answer.is_whole
    if answer.is_whole:
        verdict.usages = _check_answer(client, answer)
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
    if not (last and last.replica.plan.is_fallback and last.fault and client.status == 200):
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
    authors = list({visit.replica.plan.build: visit.replica.author for visit in client.visits}.values())
    runs = [(author, run) for author in authors for run in _runs_like(author, authors, plan, answer)]
    _require(runs, "wrong answer", (answer.reasoning, answer.text, answer.calls, answer.finish))
    ended = [(author, run) for author, run in runs if _ends_like(author.engine, run, answer)]
    told = answer.finish, answer.stop_string, answer.last_event
    _require(ended, "wrong ending", f"{told}, not {runs[0][1].finish, runs[0][1].stop_string}")

    usages = [run.usage for _, run in ended]
    is_optional = plan.route in (CHAT, COMPLETIONS) and plan.wish.is_stream and not plan.wish.wants_usage
    is_unasked = plan.route == COMPLETIONS and any(author.engine == LLAMA_CPP for author in authors)
    allowed = [None, *usages] if is_optional and is_unasked else [None] if is_optional else usages
    _require(answer.usage in allowed, "wrong usage", f"{answer.usage}, not {allowed}")

    last = [visit for visit in client.visits if visit.is_leg][-1].replica.author
    others = (visit.replica.author for visit in client.visits if visit.replica.author is not last)
    is_lost = any(answer.id in author.stored for author in others)
    _require(not is_lost, "not stored", f"{answer.id} was to be stored by a replica that did not finish it")
    return usages


def _runs_like(author, authors, plan, answer):
    """Allows for thoughts that were broken off before the answer began again, as a client may see them."""
    reasoning, start = answer.reasoning, author.start(plan.route, plan.document)
    for place in range(len(reasoning) + 1):
        if place and (place == len(reasoning) or not _are_thoughts(reasoning[:place], authors, plan)):
            continue
        if runs := author.runs_like(start, reasoning[place:], answer.text, answer.calls):
            # A run that repeats the broken thought must not be shown again from its start.
            return [] if place and reasoning[place:].startswith(reasoning[:place].strip()) else runs
    return []


def _are_thoughts(text, authors, plan):
    """Says whether a text is the starts of one or more thoughts."""
    for author in authors:
        start = author.start(plan.route, plan.document)
        for run in start.search(lambda run: not run.raw_text and text.startswith(run.reasoning)):
            rest = text[len(run.reasoning) :].removeprefix("\n\n")  # A chat has no other mark for that.
            if run.reasoning and (not rest or _are_thoughts(rest, authors, plan)):
                return True
    return False


def _ends_like(engine, run, answer):
    route = run.order.route
    if route == RESPONSES and run.finish == "length":
        if engine == LLAMA_CPP:  # It says that the response is complete.
            return True
        return answer.finish == "length" and (engine != SGLANG or answer.last_event != "completed")
    return answer.finish == run.finish and (route != MESSAGES or answer.stop_string == run.stop_string)


# What the replicas got.


def _check_visit(client, visit):
    plan, replica = client.plan, visit.replica.plan
    where = f"{replica.name} at {visit.at:.4f}"
    if tenant := plan.tenant:
        _require(replica.pool in (tenant.pools or [replica.pool]), "forbidden pool", where)
        _require(all(tenant.key.encode() not in each for each in visit.headers.values()), "leaked key", where)
    if visit.method == "POST":
        _require(visit.document, "edited body", f"{where} got no JSON")
    if not visit.order:
        return
    _check_body(plan, visit, where)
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
        if replica.build.engine == LLAMA_CPP:
            is_uncached = visit.document.get("cache_prompt") is False
            _require(is_uncached == scenario.is_shared(replica), "shared cache", where)


def _check_body(plan, visit, where):
    own, got, engine = plan.document, visit.document, visit.replica.plan.build.engine
    if plan.wish.question not in str(got):
        _require(not visit.is_leg, "edited body", f"{where} got another prompt")
        return  # It is capq's own request.
    is_fallback = visit.replica.plan.is_fallback
    model = MODEL if own["model"] == ALIAS else own["model"]
    _require(got.get("model") == model, "edited body", f"{where} got the model {got.get('model')}")
    _require(visit.target.endswith(plan.query) or not visit.is_leg, "edited body", f"{where} lost the query")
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
    was_heard = all(visit.fault in (BUSY, REJECTED) and visit.sent and not was_ended for visit in runs)
    return False if was_heard and (runs or not client.visits) else None


def _has_surely_run(visit):
    is_waiting_for_prompt = visit.document.get("bootstrap_room") and visit.is_leg and not visit.sent
    looks_stale = visit.fault in (STALE, DROP, CRASH) and not visit.sent
    return not (visit.fault in (BUSY, REJECTED) or is_waiting_for_prompt or looks_stale)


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
        output = plan.wish.limit or math.inf if any(visit.is_leg for visit in client.visits) else 0
    sure = int(bool(was_taken))
    has_output = verdict.answer.has_content or any(map(_wrote_unseen, client.visits))
    return (sure, sure, int(has_output)), (1, prompt, output)


def _wrote_unseen(visit):
    """Says whether an engine was long at work on an unstreamed answer, of which capq never got a byte."""
    is_long = visit.ended_at - visit.at > UNSEEN_S
    is_unstreamed = visit.is_leg and visit.order and not visit.order.is_stream
    return is_unstreamed and _has_surely_run(visit) and is_long and not visit.sent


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


def _check_buckets(tenant, requests, tokens, minutes):
    """Each bucket earns one in a minute, and the usage has each request's tokens rounded."""
    totals = tenant.usage.values()
    count = sum(each.requests for each in totals)
    used = sum(each.prompt_tokens + each.output_tokens for each in totals)
    _require(count - minutes <= requests <= count + 0.01, "rate differs", f"{requests} requests, not {count}")
    _require(abs(tokens - used) <= minutes + count, "rate differs", f"{tokens} tokens, not {used}")
