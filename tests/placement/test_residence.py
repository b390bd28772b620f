"""Conversations that outgrow the caches: who waits in line for a place, for how long, and what is gained."""

import random
from collections import Counter
from dataclasses import replace
from itertools import count
from statistics import fmean

import pytest

from capq.broker.core import Probe
from capq.broker.core.placement.seen_patience import SeenPatience
from capq.broker.observe.observer import Observer
from capq.config.tenants import TenantConfig
from capq.engines.engine import EngineFacts
from capq.protocol.messages import Acquire, Release
from capq.sim.broker_router import BrokerRouter
from capq.sim.contest import ROUTERS
from capq.sim.hardware import Hardware, Reports
from capq.sim.replay import Replay
from capq.sim.synthetic import chats
from capq.sim.workload import BLOCK_TOKENS, Turn, chain
from capq.v1 import broker_pb2 as pb

FLEET = [Hardware(kv_tokens=150_000)] * 2
FITTING = 9  # So many of the agents below fit its caches.
FROM_S, UNTIL_S = 120, 400

_names = count(1)


def agent(number, *, tokens=30_000, think_s=2.0, **fields):
    """Holds one conversation for ever, which grows a little at each turn."""
    rng, name = random.Random(number), next(_names)
    size, delay_s = int(tokens * rng.uniform(0.8, 1.2)), rng.uniform(0, 20)
    while True:
        yield Turn(
            delay_s, chain(range(size // BLOCK_TOKENS), name), size, rng.randint(50, 150), name, **fields
        )
        size, delay_s = size + rng.randint(1, 40), think_s * rng.uniform(0.2, 1.8)


def agents(number, start=0, **options):
    return [agent(each, **options) for each in range(start, start + number)]


class Watched(BrokerRouter):
    """Notes who was ever in line. The options say how its clients differ."""

    def __init__(self, fleet=FLEET, *, weights=None, priorities=None, leaves_after_s=None, **options):
        super().__init__(fleet, **options)
        self.fleet, self.lined_up, self.left = fleet, set(), []
        self._priorities, self._leaves_after_s = priorities or {}, leaves_after_s
        tenants = {name: TenantConfig(weight=weight) for name, weight in (weights or {}).items()}
        self.driver.core.configure_tenants(tenants, 0.0)
        self.observer = Observer(self.driver.core, lambda: self.driver.now)
        self._asked = {}

    @property
    def state(self):
        return next(iter(self.driver.core._placement._pools.values()))

    def run(self, workload, until_s=UNTIL_S):
        return Replay(self, self.fleet).run(workload, until_s)

    def cancel_and_retry(self, lease):
        self.driver.send(self._link, Release(lease), self._asked[lease][0])
        self._asked[lease] = self._asked[lease][0], self.driver.now

    def _send(self, message, now):
        if type(message) is Acquire:
            message.priority, message.request_id = self._priorities.get(message.tenant, 0), str(message.lease)
            self._asked[message.lease] = message, now
        super()._send(message, now)

    def _place(self):
        super()._place()
        self.lined_up.update(self._waiting[plan.acquire.lease] for plan in self.state.line.arrivals)
        for lease in list(self._waiting) if self._leaves_after_s else ():
            if self.driver.now - self._asked[lease][1] > self._leaves_after_s:
                self.left += [self.driver.now] * (self._waiting[lease] in self.lined_up)
                self.cancel_and_retry(lease)
                super()._place()


def finished(requests):
    return [each for each in requests if FROM_S < each.done_at < UNTIL_S]


def waits_s(requests):
    return [min(each.first_token_at, UNTIL_S) - each.sent_at for each in requests if each.sent_at > FROM_S]


@pytest.mark.parametrize("streaming", [True, False])
@pytest.mark.parametrize("reports", [Reports.USAGE, Reports.COUNTERS])
def test_three_times_too_many_agents_get_nearly_the_work_of_those_that_fit(reports, streaming):
    fleet = [replace(FLEET[0], reports=reports)] * 2
    fitting, flood = (
        len(finished(Watched(fleet).run(agents(number, streaming=streaming))))
        for number in (FITTING, 3 * FITTING)
    )
    thrashing = len(finished(Replay(ROUTERS["sglang"](fleet), fleet).run(agents(3 * FITTING), UNTIL_S)))

    assert flood > 0.8 * fitting
    assert flood > 1.7 * thrashing


def test_host_memory_counts_as_room():
    fleet = [replace(FLEET[0], host_tokens=600_000)] * 2
    fitting, flood = Watched(fleet), Watched(fleet)

    fitting.run(agents(3 * FITTING))
    work = len(finished(flood.run(agents(7 * FITTING))))

    assert flood.lined_up and not fitting.lined_up
    assert work > 1.7 * len(
        finished(Replay(ROUTERS["sglang"](fleet), fleet).run(agents(7 * FITTING), UNTIL_S))
    )


def documents():
    sizes = {"system_prompts": 60, "system_tokens": 20_000, "opening_tokens": 200}
    return chats(700, per_second=2, turns=1, **sizes)


def replayed_by_the_clock():
    """Each turn is sent at its time, whether or not the last has been answered."""
    every_s, users = 2.0, agents(3 * FITTING)
    return [
        [replace(next(user), delay_s=n * every_s + i / 10)] for n in range(20) for i, user in enumerate(users)
    ]


@pytest.mark.parametrize(
    "workload",
    [lambda: agents(FITTING - 2), documents, replayed_by_the_clock],
    ids=["conversations that fit", "questions about documents", "turns that wait for no answer"],
)
def test_nobody_waits_in_line_where_that_would_gain_nothing(workload):
    router = Watched()

    assert len(finished(router.run(workload()))) > 100
    assert not router.lined_up


@pytest.mark.parametrize("think_s", [10, 60])
def test_nobody_waits_in_line_if_the_engines_could_compute_every_prompt_during_the_pauses(think_s):
    router = Watched()

    requests = finished(router.run(agents(3 * FITTING, think_s=think_s)))

    assert fmean(each.cached / each.turn.prompt for each in requests) < 0.5
    assert router.lined_up.isdisjoint(requests)


def test_people_who_pause_until_they_are_evicted_do_not_wait_for_a_place_beside_agents():
    router = Watched(weights={"": 1, "people": 1})

    requests = router.run([*agents(3 * FITTING), *agents(3, 100, think_s=60, tenant="people")])

    assert sum(each.turn.tenant == "people" for each in requests) > 12
    assert {each.turn.tenant for each in router.lined_up} == {""}


def test_short_prompts_and_single_requests_pass_the_line():
    short = agents(4, 100, tokens=2000, think_s=30)
    singles = [[replace(next(agent(200 + n)), delay_s=FROM_S + 25 * n)] for n in range(10)]
    single_sessions, router = {turns[0].session for turns in singles}, Watched()

    requests = router.run([*agents(3 * FITTING), *short, *singles])

    passing = [each for each in requests if each.turn.prompt < 3000 or each.turn.session in single_sessions]
    assert len(router.lined_up) > 50 and router.lined_up.isdisjoint(passing)
    assert max(waits_s(passing)) < 8


@pytest.mark.parametrize("think_s", [2, 0])
def test_all_get_about_the_same_service_even_if_they_never_pause(think_s):
    requests = Watched().run(agents(3 * FITTING, think_s=think_s), 1000)

    turns = Counter(each.turn.session for each in requests)
    assert len(turns) == 3 * FITTING
    assert min(turns.values()) > max(turns.values()) / 3
    assert max(min(each.first_token_at, 1000) - each.sent_at for each in requests) < 120


@pytest.mark.parametrize("weights", [{"a": 1, "b": 1}, {"a": 2, "b": 1}], ids=str)
def test_tenants_get_places_by_their_weights_and_not_by_their_agents(weights):
    workload = [*agents(FITTING + 3, tenant="a"), *agents(2 * FITTING, 50, tenant="b")]

    work = Counter()
    for each in finished(Watched(weights=weights).run(workload)):
        work[each.turn.tenant] += each.turn.prompt - each.cached + 2 * each.turn.output

    assert work["a"] / work["b"] == pytest.approx(weights["a"] / weights["b"], rel=0.25)


@pytest.mark.parametrize(("priority", "most_s"), [(0, 2), (1, 1)])
def test_a_few_agents_beside_another_tenants_flood_run_at_nearly_full_speed(priority, most_s):
    router = Watched(weights={"few": 1, "flood": 1}, priorities={"few": priority})

    requests = router.run([*agents(3, tenant="few"), *agents(3 * FITTING, 50, tenant="flood")])

    few, flood = (fmean(waits_s(r for r in requests if r.turn.tenant == name)) for name in ("few", "flood"))
    assert few < most_s < 4 < flood


@pytest.mark.parametrize("streaming", [True, False])
def test_nobody_waits_past_the_patience_that_it_declares(streaming):
    def longest_s(**options):
        requests = finished(Watched(**options).run(agents(2 * FITTING, streaming=streaming)))
        return max((each.first_token_at if streaming else each.done_at) - each.sent_at for each in requests)

    assert longest_s(patience_s=25) < 25 < longest_s()


def test_a_tenant_gains_little_by_declaring_a_short_timeout():
    class Impatient(Watched):
        def _send(self, message, now):
            if type(message) is Acquire and message.tenant == "b":
                message.patience_s = 1.0
            super()._send(message, now)

    workload = [*agents(2 * FITTING, tenant="a"), *agents(2 * FITTING, 50, tenant="b")]

    turns = Counter(each.turn.tenant for each in finished(Impatient(weights={"a": 1, "b": 1}).run(workload)))

    assert turns["a"] > 0.7 * turns["b"]


def test_conversations_that_lose_their_places_together_do_not_go_back_together():
    router = Watched(patience_s=30)
    requests = finished(router.run(agents(3 * FITTING)))

    waits = sorted(each.granted_at - each.sent_at for each in router.lined_up.intersection(requests))

    assert waits[-5] - waits[len(waits) // 2] > 1.5


def test_a_timeout_that_clients_do_not_declare_is_learned_from_those_that_leave():
    router = Watched(leaves_after_s=25)

    router.run(agents(2 * FITTING), 1000)

    assert router.left[0] < FROM_S
    assert sum(at > FROM_S for at in router.left) < 0.02 * len(router.lined_up)


def test_a_client_that_changes_its_mind_is_soon_forgotten():
    patience = SeenPatience(300)
    patience.left(2)
    assert patience.seconds == 150

    for _ in range(40):
        patience.stayed(100)

    assert patience.seconds > 300


def test_status_explain_and_the_wanted_replicas_say_by_how_much_the_caches_are_outgrown():
    router = Watched()
    router.run(agents(3 * FITTING))

    status = router.observer.status()

    (pool,), waiter = status.pools, next(iter(router.state.line.arrivals))
    assert 15 <= pool.in_line <= 21
    assert pool.cache_shortfall == pytest.approx(2, abs=0.4)
    assert pool.wanted_replicas in (7, 8, 9)  # Six would be full.
    first = status.findings[0]
    assert first.suspect == pb.SUSPECT_CACHE
    assert f"have outgrown its caches by {pool.cache_shortfall:.0%}, and {pool.in_line} wait" in first.text
    assert f"calls for {pool.wanted_replicas}" in first.advice
    why = router.driver.core.requests.explain(waiter.acquire.request_id, router.driver.now)["why_waited"]
    assert f"conversations had outgrown the caches by {waiter.shortfall:.0%}" in why


class Troubled(Watched):
    """Has clients cancel and replicas restart at random, and checks the line's books at each step."""

    def __init__(self, seed):
        self._random = rng = random.Random(seed)
        hardware = Hardware(rng.choice([90_000, 150_000]), rng.choice([0, 200_000]), rng.choice([3, 128]))
        options = {"prefillers": rng.choice([0, 0, 1]), "patience_s": rng.choice([0, 40])}
        super().__init__(
            [hardware] * 3, weights={"a": 1, "b": 3}, priorities={"b": rng.randint(-1, 1)}, **options
        )

    def arrived(self, request, now):
        super().arrived(request, now)
        core, draw = self.driver.core, self._random.random()
        if draw < 0.05 and self._waiting:
            self.cancel_and_retry(self._random.choice(list(self._waiting)))
        elif draw > 0.995:
            url = self._random.choice(list(self._numbers)[1:])
            for _ in range(3):
                core.probed(url, Probe.FAILED, "", now)
            for _ in range(3):
                self.driver.bring_up(url, EngineFacts(engine="vllm", kv_tokens=self.fleet[0].kv_tokens))
            self.driver.flush()
        self._place()
        line = self.state.line.arrivals
        assert self.state.line.size == sum(plan.line_size for plan in line)
        assert sum(plan.is_first_in_line for plan in line) == bool(line)


@pytest.mark.parametrize("seed", range(5))
def test_every_request_is_served_and_nothing_is_left_whatever_happens(seed):
    router, users = Troubled(seed), [*agents(20, tenant="a"), *agents(20, 50, tenant="b", streaming=False)]

    requests = Replay(router, router.fleet).run([[next(user) for _ in range(20)] for user in users])

    assert router.lined_up
    assert all(each.done_at < 5000 for each in requests) and len(requests) == 800
    assert (router.state.line.arrivals, router.state.line.size, router.state.waiting) == ({}, 0, 0)
    assert not any(
        rank.awaited for ranks in router.driver.core._placement.index.ranks.values() for rank in ranks
    )
