"""Models that take turns on a device. The stage itself checks that no request meets a sleeper."""

import pytest

from capq.broker.core import ActionKind
from capq.protocol.enums import RefusalReason, ReplicaState
from capq.protocol.messages import Acquire, Running
from testbed.core.device_stage import LOAD_S, SLEEP_S, SWAP_S, WAKE_S, DeviceStage, LoaderStage, url_of

A, B, C = map(url_of, "abc")
LONGEST_TURN_S = 15 * SWAP_S


def measured(*arguments, **devices):
    """The broker has timed a round of swaps, and the first model has been idle since."""
    stage = DeviceStage(*arguments, **devices)
    models = devices["gpu0"]
    for model in models[1:] + models[0]:
        stage.ask(model)
        stage.wait(30)
    stage.log.clear()
    return stage


def part_spent_swapping(stage, seconds):
    return sum(WAKE_S if kind is ActionKind.WAKE else SLEEP_S for _, kind, _ in stage.log) / seconds


@pytest.mark.parametrize("tells", [True, False])
def test_the_first_request_starts_one_wake_which_later_ones_share(tells):
    stage = DeviceStage(gpu0="ab", tells=tells)
    calls = []

    for _ in range(3):
        calls.append(stage.ask("b"))
        stage.wait(1)
    stage.wait(10)

    assert stage.changes() == ["sleep a", "wake b"]
    assert len({call.granted_at for call in calls}) == 1
    assert calls[0].waited_s < SWAP_S + 1


def test_the_holder_sleeps_only_when_its_last_request_has_ended():
    stage = DeviceStage(gpu0="ab")
    long, other = stage.ask("a", 40), stage.ask("b")

    stage.wait(60)

    assert stage.changes() == ["sleep a", "wake b"]
    assert long.ended_at <= stage.log[0][0] < other.granted_at < long.ended_at + SWAP_S + 1


def test_those_who_waited_are_served_before_their_model_goes_again():
    stage = measured(gpu0="ab")
    waiters = [stage.ask("b") for _ in range(12)]
    stage.wait(SWAP_S / 2)
    stage.flood("a")

    stage.wait(60)

    assert stage.changes() == ["sleep a", "wake b", "sleep b", "wake a"]
    assert all(call.ended_at <= stage.log[2][0] for call in waiters)


def test_two_saturated_models_both_progress_and_seldom_swap():
    stage = measured(gpu0="ab")
    stage.flood("a")
    stage.flood("b")

    stage.wait(300)

    assert 0.6 < len(stage.served(model="a")) / len(stage.served(model="b")) < 1.6
    assert part_spent_swapping(stage, 300) < 0.2
    assert stage.longest_wait_s() < LONGEST_TURN_S


def test_every_wait_is_bounded_under_a_flood_of_the_holder():
    stage = measured(gpu0="abc")
    stage.flood("a")
    stage.wait(5)
    calls = [stage.ask("b"), stage.ask("c")]

    stage.wait(2 * LONGEST_TURN_S)

    assert min(call.waited_s for call in calls) < LONGEST_TURN_S
    assert stage.longest_wait_s() < 1.5 * LONGEST_TURN_S


def test_no_swap_begins_in_an_agents_pause():
    stage = measured(gpu0="ab")
    stage.flood("a", 1, pause_s=1)
    stage.wait(21.1)
    assert not stage.running()
    other = stage.ask("b")

    stage.wait(1.5)
    assert stage.running(model="a")
    assert stage.changes() == []

    stage.wait(LONGEST_TURN_S)
    assert other.waited_s < LONGEST_TURN_S


def test_a_high_priority_passes_a_low_flood_on_another_model():
    stage = measured(gpu0="ab")
    stage.flood("a", priority="low")
    stage.wait(5)

    call = stage.ask("b", priority="high")
    stage.wait(10)

    assert call.waited_s < SWAP_S + 2


def test_a_low_priority_waits_until_it_has_aged_to_the_holders():
    stage = measured(gpu0="ab")
    stage.flood("a", 1, priority="high", pause_s=0.5)
    stage.wait(5)

    call = stage.ask("b", priority="low")
    stage.wait(2 * LONGEST_TURN_S)

    assert 2 * 10 <= call.waited_s < LONGEST_TURN_S


def test_a_tenant_that_floods_several_models_does_not_starve_another():
    stage = measured({"greedy": {}, "modest": {}}, gpu0="abcd")
    for model in "abc":
        stage.flood(model, tenant="greedy")
    stage.flood("d", tenant="modest")

    stage.wait(400)

    assert len(stage.served(tenant="modest")) > 0.6 * len(stage.served(tenant="greedy"))
    assert all(len(stage.served(model=model, tenant="greedy")) > 20 for model in "abc")


def test_a_tenant_of_more_weight_gets_longer_turns():
    stage = measured({"heavy": {"weight": 3}, "light": {}}, gpu0="ab")
    stage.flood("a", tenant="light")
    stage.flood("b", tenant="heavy")

    stage.wait(400)

    assert 2 < len(stage.served(tenant="heavy")) / len(stage.served(tenant="light")) < 4.5


def test_a_busy_model_gets_more_devices_and_gives_them_back():
    stage = DeviceStage(gpu0="ab", gpu1="ba", gpu2="ca")
    stage.flood("a", 30)
    stage.wait(40)
    assert stage.awake == {url_of("a", device) for device in ("gpu0", "gpu1", "gpu2")}

    call = stage.ask("c")
    stage.wait(LONGEST_TURN_S)
    assert call.waited_s < LONGEST_TURN_S

    stage.stop("a")
    stage.wait(60)
    calls = [stage.ask("b"), stage.ask("c")]
    stage.wait(10)
    assert max(call.waited_s for call in calls) < SWAP_S + 1


def test_a_drain_is_called_off_when_its_waiter_leaves():
    stage = DeviceStage(gpu0="ab")
    stage.ask("a", 30)
    waiter = stage.ask("b", priority="high")
    stage.wait(1)
    held_back = stage.ask("a")
    stage.wait(1)
    assert not held_back.url

    stage.cancel(waiter)
    stage.wait(40)

    assert held_back.waited_s < 1.5
    assert stage.changes() == []


def test_a_request_overflows_at_once_if_the_wake_is_too_long_and_its_model_is_woken_all_the_same():
    stage = measured(gpu0="ab")

    call = stage.ask("b", max_wait_s=2, has_next_target=True)
    assert call.refusal.reason is RefusalReason.OVERFLOW

    stage.wait(2 * SWAP_S)
    assert stage.ask("b", max_wait_s=2, has_next_target=True).url == B


def test_a_request_that_can_wait_for_the_wake_does_not_overflow():
    stage = measured(gpu0="ab")

    call = stage.ask("b", max_wait_s=2 * SWAP_S, has_next_target=True)
    stage.wait(2 * SWAP_S)

    assert call.url == B


def test_a_failed_wake_restores_the_last_model_and_a_second_ejects():
    stage = DeviceStage(gpu0="ab")
    stage.failing.add(B)
    call = stage.ask("b")

    stage.wait(60)

    assert stage.changes() == ["sleep a", "wake b", "wake a"] * 2
    assert stage.core.views.replica(B, stage.now).state is ReplicaState.EJECTED
    assert call.refusal.reason is RefusalReason.NO_REPLICA
    assert f"{B} is ejected, since it did not wake: it is out of memory" in call.refusal.message
    assert stage.ask("a").url == A

    stage.failing.clear()
    stage.wait(60)
    call = stage.ask("b")
    stage.wait(10)
    assert call.url == B
    assert stage.core.views.replica(B, stage.now).state is ReplicaState.UP


def test_a_holder_that_cannot_sleep_goes_on_serving_and_the_refusal_names_it():
    stage = DeviceStage(gpu0="ab")
    stage.sleepless.add(A)
    call = stage.ask("b")

    stage.wait(5)

    assert f"{A} cannot leave its device: it lacks a flag" in call.refusal.message
    assert stage.ask("a").url == A
    assert stage.changes() == []


def test_a_removed_holder_ends_its_requests_and_sleeps_before_the_next_wakes():
    stage = DeviceStage(gpu0="ab")
    long = stage.ask("a", 10)
    stage.configure({B: "gpu0"})

    call = stage.ask("b")
    stage.wait(20)

    assert stage.changes() == ["sleep a", "wake b"]
    assert long.ended_at < call.granted_at < stage.now


def test_a_removed_sleeper_is_woken_when_it_is_back():
    stage = measured(gpu0="ab")
    stage.configure({A: "gpu0"})
    stage.wait(1)
    stage.configure({A: "gpu0", B: "gpu0"})

    call = stage.ask("b")
    stage.wait(10)

    assert call.url == B


def test_a_replica_that_comes_back_without_a_device_is_left_alone():
    stage = DeviceStage(gpu0="ab")
    stage.configure({B: "gpu0"})
    stage.devices[A] = ""
    stage.configure(stage.devices)

    calls = [stage.ask("a"), stage.ask("b")]
    stage.wait(10)

    assert stage.changes() == ["wake b"]
    assert [call.url for call in calls] == [A, B]


def test_requests_that_hang_on_two_sleepers_do_not_keep_each_other_waiting_for_ever():
    stage = DeviceStage(gpu0="abc", tells=False)

    stage.send(stage.link, *(Running(Acquire(n, "p"), url) for n, url in enumerate((B, C), 100)))
    stage.wait(30)

    assert stage.changes() == ["sleep a", "wake b"]


@pytest.mark.parametrize("engine", ["llama.cpp", "ollama"])
def test_a_loader_serves_models_in_turn_and_evicts_none_in_mid_answer(engine):
    stage = LoaderStage(engine, fits=2)
    for model in "abc":
        stage.ask(model)
        stage.wait(10)
    for model in "abc":
        stage.flood(model, 4)

    stage.wait(300)

    assert stage.cut_answers == 0
    assert stage.loads * LOAD_S < 0.25 * 300
    assert stage.longest_wait_s() < LONGEST_TURN_S
    assert min(len(stage.served(model=model)) for model in "abc") > 100


def test_ollama_keeps_more_models_once_more_fit():
    stage = LoaderStage("ollama", fits=1)
    for model in "ab":
        stage.ask(model)
        stage.wait(10)
    stage.ask("b", 20)
    waiter = stage.ask("a")
    stage.wait(40)
    assert 20 <= waiter.waited_s < 25

    stage.fits = 3
    for model in "bc":
        stage.ask(model)
        stage.wait(20)
    loads = stage.loads

    assert all(stage.ask(model).url for model in "abc")
    assert stage.loads == loads
