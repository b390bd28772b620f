"""An engine that has stopped working is told from one that is busy. Its probes pass either way."""

import math
from dataclasses import replace

import pytest

from capq.broker.core import Probe
from capq.engines.engine import EngineFacts, EngineLoad, RankLoad
from capq.protocol.enums import Outcome, ReplicaState
from capq.protocol.messages import Beat, FirstToken, Grant
from testbed.core.stage import A, B, BrokerStage
from tests.core.engine_stage import Engine, EngineStage

UP, DOWN = ReplicaState.UP, ReplicaState.DOWN
SLOWEST_PROMPT_S = 0.52  # The stage's 20 tokens and a template, at the 100 tokens a second that are assumed.


def busy(slots=4, users=2, **options):
    stage = EngineStage(Engine("vllm", slots, **options))
    stage.users = users
    return stage


@pytest.mark.parametrize("streamed_part", [1, 0])
@pytest.mark.parametrize("patience_s", [math.inf, 8, 1.5])
@pytest.mark.parametrize(("slots", "users"), [(1, 1), (4, 40), (1024, 100)])
def test_a_stalled_engine_is_out_until_it_works_though_clients_come_and_go(
    slots, users, patience_s, streamed_part
):
    stage = busy(slots, users)
    stage.streamed_part, stage.output_tokens = streamed_part, (5, 20)
    stage.run(3)

    stage.engine.is_stalled, stage.patience_s = True, patience_s
    most_s = 15 + min(users, 80) * SLOWEST_PROMPT_S
    assert stage.run_until(DOWN, most_s) < most_s
    gauges = stage.engine.gauges  # Real vLLM shows one more step as its requests are taken away.
    stage.engine.gauges = replace(gauges, progress=gauges.progress + 1, running=(0,))
    assert stage.run_until(UP, 15) == math.inf
    stage.engine.is_stalled = False
    assert stage.run_until(UP, 3) < 3


def test_an_engine_that_stalled_while_idle_is_found_by_its_next_request():
    stage = busy(users=0)
    stage.engine.is_stalled = True
    assert stage.run_until(DOWN, 60) == math.inf

    stage.users = 1
    assert stage.run_until(DOWN, 15) < 15


def test_a_long_unstreamed_answer_is_no_stall():
    stage = busy()
    stage.streamed_part, stage.output_tokens = 0, (5000, 5000)

    assert (stage.run_until(DOWN, 120), stage.tests) == (math.inf, 0)


@pytest.mark.parametrize("streamed_part", [1, 0])
@pytest.mark.parametrize("prompt_tokens", [500, 4000])
def test_a_long_prefill_on_a_slow_engine_is_no_stall(prompt_tokens, streamed_part):
    stage = busy(prefill_per_s=120)
    stage.prompt_tokens, stage.streamed_part = prompt_tokens, streamed_part

    assert stage.run_until(DOWN, 200) == math.inf


def test_a_slot_that_is_held_for_no_work_is_no_stall():
    """The engine has finished an answer that its client is slow to read."""
    stage = busy(users=0)
    stage.peer.asks(1)
    assert stage.peer.grants()

    assert stage.run_until(DOWN, 60) == math.inf
    assert 0 < stage.tests <= 15


def test_a_frozen_server_is_out_however_long_its_prompts_are():
    stage = busy()
    stage.prompt_tokens, stage.streamed_part = 4000, 0
    stage.run(1)

    for _ in range(3):
        stage.wait(5)
        stage.probe(A, Probe.TIMED_OUT)
        stage.core.load_read(A, None, stage.now)
    assert stage.state() is DOWN


def test_a_sleeping_engine_is_out_at_once_and_gets_no_test_request():
    stage = busy()
    stage.run(1)
    engine, awake = stage.engine, stage.engine.gauges

    engine.is_stalled, engine.gauges = True, replace(awake, is_asleep=True)
    assert stage.run_until(DOWN, 2) < 2
    stage.run(30)
    assert (stage.replica().detail, stage.tests) == ("its engine is asleep", 0)
    engine.is_stalled, engine.gauges = False, awake
    assert stage.run_until(UP, 3) < 3


class Watched(BrokerStage):
    """Replicas whose readings the test writes itself, once a second."""

    def __init__(self, facts, load, urls=(A,)):
        super().__init__(dict.fromkeys(urls, 256), placement="least-loaded")
        self.load, self.refuses_tests, self.silent_leases = load, False, ()
        for url in urls:
            self.core.described(url, facts, self.now)
            self.core.load_read(url, load, self.now)
        self.peer = self.hello("worker")

    def run(self, seconds):
        for _ in range(seconds):
            self.wait(1)
            self.peer.says(Beat(silent_leases=self.silent_leases))
            self.core.load_read(A, self.load, self.now)
            for rank in self.replica().ranks_to_test if self.refuses_tests else ():
                self.core.tested(A, rank, self.now, was_refused=True)
            self.flush()


def vllm(ranks=1):
    return Watched(EngineFacts("vllm", ranks=ranks), EngineLoad("/metrics", (0,), (0,), progress=0))


def ollamas(*urls):
    facts = EngineFacts("ollama", models={"a": "{}", "b": "{}"}, runs_models_apart=True)
    return Watched(facts, EngineLoad("/api/ps", loaded_models=frozenset("ab")), urls)


@pytest.mark.parametrize("have_clients_left", [False, True])
@pytest.mark.parametrize(("prompts", "prompt_bytes", "step_s"), [(32, 60, 19), (8, 1000, 28), (200, 10, 45)])
def test_patience_follows_all_the_prompts_that_may_be_in_one_step(
    prompts, prompt_bytes, step_s, have_clients_left
):
    stage = vllm()
    stage.peer.asks(*range(prompts), prompt_bytes=prompt_bytes, generates=True)
    stage.run(2)
    for lease in range(1, prompts) if have_clients_left else ():
        stage.peer.releases(lease, Outcome.UNSPECIFIED)

    stage.run(step_s - 2)
    assert stage.state() is UP
    stage.run(52 - step_s)
    assert stage.state() is DOWN


def test_a_request_with_nowhere_else_to_go_waits_out_a_stall_but_not_a_death():
    stage = vllm()
    stage.peer.asks(1)
    stage.run(12)

    stage.peer.asks(2, waits_out_stall=True)
    stage.peer.asks(3)
    assert stage.peer.refusals().keys() == {3}
    stage.probe(A, Probe.FAILED, times=3)
    assert stage.peer.refusals().keys() == {2}


def test_an_engine_that_refuses_the_test_request_is_found_and_comes_back_by_a_trial():
    stage = vllm()
    stage.refuses_tests = True
    stage.peer.asks(1)
    stage.run(12)
    assert stage.state() is DOWN and stage.peer.grants()
    stage.peer.releases(1, Outcome.UNSPECIFIED)

    stage.peer.asks(2, 3, 4, waits_out_stall=True)
    stage.run(6)
    assert stage.peer.grants().keys() == {2}
    stage.peer.releases(2, Outcome.UNSPECIFIED)
    stage.run(10)
    assert stage.state() is DOWN and stage.peer.grants().keys() == {3}
    stage.peer.releases(3)
    assert stage.state() is UP and stage.peer.grants().keys() == {4}


def test_a_slow_reader_is_no_stall_though_the_test_request_is_refused():
    stage = vllm()
    stage.refuses_tests = True
    stage.peer.asks(1, streaming=True)
    stage.peer.says(FirstToken(1, 0.1))

    stage.run(60)
    assert stage.state() is UP


@pytest.mark.parametrize("is_prefilling", [False, True])
def test_a_rank_that_hangs_gets_nothing_until_it_passes_a_test(is_prefilling):
    stage = vllm(ranks=2)
    stage.peer.asks(1, 2)
    for second in range(20):
        ranks = RankLoad(second, 1, 0), RankLoad(0, 1, 0, second / 100 * is_prefilling)
        stage.load = EngineLoad("/metrics", (1, 1), (0, 0), progress=second, ranks=ranks)
        stage.run(1)
    stage.peer.inbox.clear()

    def ranks_of(*leases):
        stage.peer.asks(*leases)
        return {grant.rank for grant in stage.peer.hears(Grant)}

    assert stage.state() is UP
    assert ranks_of(*range(10, 20)) == ({0, 1} if is_prefilling else {0})
    stage.core.tested(A, 1, stage.now, was_refused=False)
    assert 1 in ranks_of(*range(20, 30))


@pytest.mark.parametrize(
    ("fields", "is_reported", "is_stalled"),
    [
        ({"generates": True, "streaming": True}, True, True),
        ({"generates": True, "max_tokens": 20}, False, True),
        ({"generates": False}, False, True),
        ({"generates": True, "streaming": True}, False, False),
        ({"generates": True, "max_tokens": 2000}, False, False),
        ({"generates": True, "streaming": True, "prompt_bytes": 100_000}, True, False),
    ],
)
@pytest.mark.parametrize("urls", [[A], [A, B]])
def test_a_model_has_stalled_once_no_request_explains_its_silence(urls, fields, is_reported, is_stalled):
    stage = ollamas(*urls)
    stage.peer.asks(1, model="a", replica=A, **{"prompt_bytes": 100} | fields)
    stage.silent_leases = (1,) * is_reported
    for lease in range(2, 62):
        stage.peer.asks(lease, model="b", replica=A)
        stage.run(1)
        stage.peer.releases(lease)

    replica = stage.replica()
    assert (replica.state, replica.is_stalled) == (UP, is_stalled)
    assert replica.ejected_models == ("a",) * (is_stalled and B in urls)


def test_a_model_that_is_being_loaded_has_not_stalled():
    stage = ollamas(A)
    stage.load, stage.silent_leases = EngineLoad("/api/ps", loaded_models=frozenset("b")), (1,)
    stage.peer.asks(1, model="a", streaming=True, generates=True)

    stage.run(120)
    assert not stage.replica().is_stalled
