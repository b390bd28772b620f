"""Counts what the seeds have crossed, so that a pass can be seen to mean something."""

from collections import Counter

from testbed.author import Answer, Malformed, read_answer
from tests.worker_simulation.liveness import may_lack_budget
from tests.worker_simulation.scenario import ALIAS, SECOND

CONTINUED, BEGUN_AGAIN, REPLAYED = "continued", "begun again", "replayed"
WAYS = (CONTINUED, BEGUN_AGAIN, REPLAYED)
_MET_BY_TRANSLATION = ("drain --move", "keep-alive", "reasoning", "slow client", "tight memory", "tools")
_MET_BY_PREEMPTION = ("client left", "deadline", "targets", "tenant with a budget", "translation")


class Census:
    """Counts the requests that had each feature, those that ended whole, and how they were resumed."""

    COLUMNS = ("requests", "whole", "had to be", *WAYS)

    def __init__(self):
        self.counts = Counter()

    def add(self, world, verdicts):
        for verdict in verdicts:
            way = verdict.is_whole and _way(verdict.client)
            columns = ["requests", verdict.is_whole and "whole", verdict.had_to_succeed and "had to be", way]
            for row in _rows(world, verdict.client):
                self.counts.update((row, column) for column in columns if column)

    def __str__(self):
        lines = [" " * 32 + "".join(f"{column:>12}" for column in self.COLUMNS)]
        for row in sorted({row for row, _ in self.counts}):
            lines.append(f"{row:32}" + "".join(f"{self.counts[row, column]:12}" for column in self.COLUMNS))
        return "\n".join(lines)


def _way(client):
    """Tells from the last leg how the answer was resumed, if it was."""
    legs = [visit for visit in client.visits if visit.is_leg]
    try:
        had = read_answer(client.plan.route, legs[-1].client_had, is_stream=True)
    except Malformed:
        had = Answer()
    if not had.has_content:
        return ""
    if legs[-1].is_continuation_of(client.plan):
        return CONTINUED
    return REPLAYED if had.text or had.calls else BEGUN_AGAIN


def _rows(world, client):
    plan, wish, visits = client.plan, client.plan.wish, client.visits
    replicas = [visit.replica for visit in visits]
    features = {
        "alias": wish.model == ALIAS,
        "tenant": plan.tenant,
        "tenant with a rate": plan.tenant and plan.tenant.burst,
        "tenant with a budget": plan.tenant and plan.tenant.budget,
        "tenant with a tight budget": may_lack_budget(client),
        "tenant with one pool": plan.tenant and plan.tenant.pools,
        "deadline": plan.deadline_s,
        "slow client": plan.stalls_after_bytes is not None,
        "keep-alive": client.body.startswith(b":"),
        "batch": plan.is_batch,
        "preemption": client.preemptions,
        "client left": client.has_left,
        "tight memory": world.scenario.body_memory,
        "second pool": any(each.plan.pool == SECOND for each in replicas),
        "fallback": any(each.plan.is_fallback for each in replicas),
        "replica that joined": any(each.plan.joins_at for each in replicas),
        "unlike replicas": len({each.plan.build for each in replicas if not each.plan.is_fallback}) > 1,
        "drain --move": any(each.is_drained for each in replicas),
        "stop strings": wish.stop_strings,
        "tools": wish.has_tools,
        "JSON": wish.is_json,
        "penalty": wish.is_penalized,
        "reasoning": any(each.plan.build.thinks for each in replicas),
    }
    translated = [visit.replica.plan for visit in visits if visit.is_translation]
    yield "all"
    yield from _rows_of_targets(world, client)
    yield from {f"translated for: {each.known_as or 'an old engine'}" for each in translated}
    yield from (f"translated: {name}" for name in _MET_BY_TRANSLATION if translated and features[name])
    if client.preemptions:
        met = features | {"translation": translated, "targets": world.scenario.is_listed(plan)}
        yield from (f"preempted: {name}" for name in _MET_BY_PREEMPTION if met[name])
    yield f"api: {plan.route}"
    yield "form: streamed" if wish.is_stream else "form: whole"
    yield f"sampling: {wish.sampling}"
    yield from (f"with: {name}" for name, applies in features.items() if applies)
    yield from {f"engine: {each.author.engine}" for each in replicas}
    yield from {f"handover: {each.author.engine}" for each in replicas if each.plan.role == "prefill"}
    yield from {f"fault: {each.fault if each.is_leg else 'in an errand'}" for each in visits if each.fault}


def _rows_of_targets(world, client):
    plan, scenario, legs = client.plan, world.scenario, [each for each in client.visits if each.is_leg]
    if scenario.is_listed(plan):
        targets, asked = scenario.targets_of(plan), [acquire for acquire, _ in client.acquires]
        turns = [each for each in scenario.requests if each.conversation == plan.conversation]
        features = {
            "all": True,
            "wildcard": plan.wish.model != scenario.model.name,
            "overflow": client.has_overflowed,
            "second round": len(asked) > 2 and client.has_overflowed and asked[0].pool == asked[-1].pool,
            "on after a fault": len({each.replica.plan.pool for each in legs}) > 1,
            "canary in turns": len(turns) > 1 and sum(bool(each.weight) for each in targets) > 1,
            "provider": any(each.replica.plan.is_provider for each in legs),
            "provider forbidden": any(
                pool.is_provider and not scenario.may_use(plan.tenant, pool.name) for pool in scenario.pools
            ),
            "tenant with models": plan.tenant and plan.tenant.models,
        }
        yield from (f"targets: {name}" for name, applies in features.items() if applies)
