"""Replicas on which a free slot is not enough: it is one model's, or it shares a context."""

from collections import Counter
from random import Random

import pytest

from capq.broker.core import Probe
from capq.engines.engine import EngineFacts, EngineLoad, Room
from capq.protocol.messages import Release
from testbed.core.rig import Rig
from testbed.core.stage import A, B, BrokerStage

CONTEXT = 1000


def routers(loaded, *, most_loaded=0, capacity=None, **settings):
    """Each has the models a, b and c, with 1, 2 and 3 slots. The model a is also called first."""
    stage = BrokerStage(dict.fromkeys(loaded, capacity), **settings)
    rooms = {name: Room(name, slots, CONTEXT) for slots, name in enumerate("abc", 1)}
    rooms["first"] = rooms["a"]
    facts = EngineFacts(
        "llama.cpp",
        capacity=3,
        models=dict.fromkeys(rooms, "{}"),
        runs_models_apart=True,
        rooms=rooms,
        most_loaded=most_loaded,
    )
    for url, models in loaded.items():
        stage.core.described(url, facts, stage.now)
        stage.core.load_read(url, EngineLoad("/v1/models", loaded_models=frozenset(models)), stage.now)
    return stage, stage.hello("worker")


def llama_cpp():
    stage = BrokerStage({A: None})
    stage.core.described(A, EngineFacts("llama.cpp", capacity=4, context_length=CONTEXT), stage.now)
    return stage, stage.hello("worker")


def crowded_llama_cpp():
    stage, peer = llama_cpp()
    peer.asks(99)
    peer.says(Release(99, was_crowded_out=True))
    peer.inbox.clear()
    return stage, peer


def of(tokens):
    return {"prompt_bytes": 2 * tokens, "max_tokens": tokens // 2, "generates": True}


def test_each_model_has_its_own_slots_under_all_its_names():
    stage, peer = routers({A: "ab"})

    for lease, model in enumerate(["a", "first", "a", "b", "b", "b", "c"]):
        peer.asks(lease, model=model)

    assert peer.grants().keys() == {0, 3, 4, 6}
    assert (stage.in_flight(), stage.replica().capacity) == (4, 6)
    peer.releases(0)
    assert peer.grants().keys() == {1}


def test_a_request_that_takes_no_slot_goes_where_its_model_is_loaded():
    _, peer = routers({A: "a", B: "b"}, most_loaded=1)

    peer.asks(1, model="b", tokenless=True)
    peer.asks(2, model="first", tokenless=True)

    assert peer.grants() == {1: B, 2: A}


def test_a_configured_capacity_is_for_all_models_together():
    _, peer = routers({A: "abc"}, capacity=2)

    for lease, model in enumerate("aabc"):
        peer.asks(lease, model=model)

    assert peer.grants().keys() == {0, 2}


def test_a_model_that_would_be_evicted_first_ends_its_answers_and_starts_no_more():
    _, peer = routers({A: "bc"}, most_loaded=2)

    for lease, model in enumerate("bcabc"):
        peer.asks(lease, model=model, priority=int(model == "a"))

    assert peer.grants().keys() == {0, 1, 4}
    peer.releases(0)
    assert peer.grants().keys() == {2}


def test_requests_are_kept_apart_only_once_their_context_has_proved_to_be_shared():
    for make, granted in ((llama_cpp, 4), (crowded_llama_cpp, 2)):
        _, peer = make()
        peer.asks(1, 2, 3, 4, **of(400))
        assert len(peer.grants()) == granted


def test_a_restart_may_bring_slots_that_share_nothing():
    stage, peer = crowded_llama_cpp()
    stage.probe(A, Probe.FAILED)
    stage.probe(A, Probe.PASSED)

    peer.asks(1, 2, 3, 4, **of(400))
    assert len(peer.grants()) == 4


@pytest.mark.parametrize("large", [of(900), of(5000), of(10) | {"runs_alone": True}])
def test_small_requests_do_not_starve_one_that_needs_the_whole_context(large):
    _, peer = crowded_llama_cpp()
    peer.asks(1, 2, **of(100))
    peer.asks(3, model="one spelling", **large)
    peer.asks(4, model="another", **of(100))
    assert peer.grants().keys() == {1, 2}

    for lease, following in ((1, set()), (2, {3}), (3, {4})):
        peer.releases(lease)
        assert peer.grants().keys() == following


@pytest.mark.parametrize("placement", ["cache-aware", "least-loaded", "round-robin"])
@pytest.mark.parametrize("seed", range(10))
def test_no_model_gets_more_than_its_slots_or_is_evicted_in_use_and_all_are_served(seed, placement):
    random = Random(seed)
    most_loaded = random.choice([1, 2, 3])
    stage, peer = routers({A: "a", B: "b"}, most_loaded=most_loaded, placement=placement)
    loaded, asked, running = {A: ["a"], B: ["b"]}, {}, {}

    for step in range(2000):
        if step < 300 and random.random() < 0.5:
            asked[step] = random.choice("abc")
            prompt = {"block_hashes": bytes([step % 5]) * 8, "block_ends": bytes([200, 0, 0, 0])}
            peer.asks(step, model=asked[step], **prompt)
        elif running:
            del running[lease := random.choice(list(running))]
            peer.releases(lease)
        stage.wait(0.05)
        for lease, url in peer.grants().items():
            model = asked.pop(lease)
            running[lease] = url, model
            loaded[url] = [*(each for each in loaded[url] if each != model), model][-most_loaded:]
        for (url, model), count in Counter(running.values()).items():
            assert model in loaded[url] and count <= "abc".index(model) + 1
        if step >= 300 and not asked:
            break

    assert not asked


def test_a_waiter_goes_once_its_replica_is_an_engine_without_rooms():
    rig, models = Rig([8]).learn(), {"a": "{}"}
    rooms = {"a": Room("a", 1, CONTEXT)}
    rig.bring_up(rig.urls[0], EngineFacts("llama.cpp", models=models, runs_models_apart=True, rooms=rooms))
    rig.core.load_read(rig.urls[0], EngineLoad("/v1/models", loaded_models=frozenset("a")), rig.now)
    first, second = (rig.acquire((name, 100), model="a") for name in "xy")
    assert (rig.where(first), rig.where(second)) == (0, None)

    rig.bring_up(rig.urls[0], EngineFacts("vllm", models=models))
    rig.advance_to(rig.now + 0.001, [rig._link])
    rig.tick([rig._link])

    assert rig.where(second) == 0
