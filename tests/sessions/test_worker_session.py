"""A worker's side of a session."""

import pytest

from capq.protocol.enums import Outcome, RefusalReason
from capq.protocol.messages import Acquire, Beat, Grant, Hello, Pin, Recall, Release, Running, Shares
from testbed.core.stage import A, B, SessionStage, T, ack

PROMPT = {"block_hashes": b"12345678", "block_ends": b"\0\2\0\0"}


def test_the_timer_runs_from_when_the_beat_was_sent():
    worker = SessionStage()
    worker.wait(0.5)
    assert worker.said(Beat) == [Beat(1)]

    worker.wait(2)
    worker.hears(ack(1))
    worker.wait(T - 2.1)
    assert worker.session.in_touch
    worker.wait(0.2)
    assert (worker.session.in_touch, worker.session.stream) == (False, 0)


def test_the_timer_follows_a_new_broker_whose_timeout_is_shorter():
    worker = SessionStage("abort")
    claim = worker.runs()
    worker.stream_breaks()
    worker.connect()

    worker.hears(ack(broker="new", timeout_s=1))
    worker.wait(1.1)
    assert claim.aborted


def test_nothing_counts_after_an_acknowledgement_that_came_too_late():
    worker = SessionStage("wait")
    worker.stream_breaks()
    worker.connect()
    claim = worker.asks()

    worker.wait(2)
    worker.hears(ack(broker="new", timeout_s=1), ack(1, "new", timeout_s=1), Grant(claim.acquire.lease, A))
    assert (worker.session.in_touch, claim.replica) == (False, "")


def test_a_grant_from_an_old_stream_is_not_used():
    worker = SessionStage("wait")
    claim, old = worker.asks(), worker.session.stream
    worker.stream_breaks()
    worker.connect()

    worker.hears(Grant(claim.acquire.lease, A), stream=old)
    assert claim.replica == ""


def test_a_grant_that_waited_out_a_stall_is_not_used():
    worker = SessionStage("wait")
    claim = worker.asks()

    worker.now += T + 0.1
    worker.hears(Grant(claim.acquire.lease, A))
    assert claim.replica == ""


def test_a_hello_declares_what_runs_and_how_long_the_rest_has_waited():
    worker = SessionStage("wait")
    ended, kept, waiting = worker.runs(A), worker.runs(B), worker.asks()
    worker.stream_breaks()
    worker.releases(ended)
    worker.wait(2)

    worker.connect()
    parts = worker.said(Hello)
    assert [each for part in parts for each in part.running] == [Running(kept.acquire, B)]
    assert [(a.lease, a.waited_s) for part in parts for a in part.waiting] == [(waiting.acquire.lease, 2)]
    assert [part.more for part in parts] == [True] * (len(parts) - 1) + [False]


def test_a_release_is_sent_once():
    worker = SessionStage()
    claim = worker.runs()

    worker.releases(claim)
    worker.releases(claim)
    assert worker.said(Release) == [Release(claim.acquire.lease, Outcome.SERVED, serial=1)]


@pytest.mark.parametrize("mode", ["share", "wait", "abort"])
def test_only_abort_cuts_streams_and_only_when_the_timer_lapses(mode):
    worker = SessionStage(mode)
    claim = worker.runs()

    worker.stream_breaks()
    worker.wait(T - 0.1)
    assert not claim.aborted
    worker.wait(0.2)
    assert claim.aborted == (mode == "abort")


def test_alone_it_starts_requests_while_its_total_is_under_its_share():
    worker = SessionStage(shares={A: 2})
    granted, second, third = worker.runs(A), worker.asks(), worker.asks()
    assert second.replica == ""

    worker.stream_breaks()
    assert (second.replica, third.replica) == (A, "")
    worker.releases(granted)
    assert third.replica == A


def test_a_worker_that_was_dealt_nothing_runs_one_request_in_the_pool():
    worker = SessionStage(shares={})
    worker.stream_breaks()

    first, second = worker.asks(), worker.asks()
    assert (bool(first.replica), bool(second.replica)) == (True, False)
    worker.releases(first)
    assert second.replica


def test_a_worker_that_was_never_dealt_shares_waits_within_the_queues_limits():
    worker = SessionStage(shares=None)
    worker.stream_breaks()

    *queued, extra = (worker.asks() for _ in range(5))
    assert extra.refusal.reason is RefusalReason.QUEUE_FULL
    assert [(claim.replica, claim.refusal) for claim in queued] == [("", None)] * 4
    worker.wait(60)
    assert {claim.refusal.reason for claim in queued} == {RefusalReason.QUEUE_TIMEOUT}


def test_it_keeps_to_its_share_and_declares_each_start_until_the_broker_has_recovered():
    worker = SessionStage(shares={A: 2})
    worker.stream_breaks()
    worker.connect()

    worker.hears(ack(broker="new", recovering=True))
    alone = worker.asks()
    assert worker.said(Running) == [Running(alone.acquire, A)]
    worker.hears(ack(broker="new"))
    asked = worker.asks()
    assert (asked.replica, worker.said(Acquire)) == ("", [asked.acquire])


def test_alone_it_keeps_to_its_latest_deal():
    worker = SessionStage(shares={A: 2})

    worker.hears(Shares(2, {B: 1}))
    worker.stream_breaks()
    assert [worker.asks().replica for _ in range(2)] == [B, ""]


@pytest.mark.parametrize("home", [A, B])
def test_alone_it_sends_a_prompt_where_it_went_before(home):
    worker = SessionStage(shares={A: 4, B: 4})
    worker.releases(worker.runs(home, **PROMPT))
    worker.runs(home)

    worker.stream_breaks()
    assert worker.asks(**PROMPT).replica == home


def test_it_tells_pins_on_each_new_stream_and_prompts_to_each_new_broker():
    worker = SessionStage()
    claim = worker.runs(B, **PROMPT)
    worker.releases(claim)
    worker.stream_breaks()
    worker.session.pin(Pin(7, B), lambda: None, worker.now)

    worker.connect()
    worker.hears(ack())
    assert worker.said(Pin | Recall) == [Pin(7, B)]
    worker.stream_breaks()
    worker.connect()
    worker.hears(ack(broker="new"))
    assert worker.said(Pin | Recall) == [Pin(7, B), Recall(claim.acquire, B)]


def test_many_prompts_do_not_keep_a_pin_from_a_new_broker():
    worker = SessionStage()
    for _ in range(1000):
        worker.releases(worker.runs(**PROMPT))
    worker.session.pin(Pin(7, B), lambda: None, worker.now)
    worker.stream_breaks()
    worker.connect()

    worker.hears(ack(broker="new"))
    assert (worker.said(Pin), len(worker.said(Recall))) == ([Pin(7, B)], ack().recall - 1)


@pytest.mark.parametrize("tokenless", [False, True])
def test_another_workers_pin_is_asked_for_only_after_the_recovery_window(tokenless):
    worker = SessionStage(shares={A: 4, B: 4})
    worker.stream_breaks()
    early = worker.asks(pin=7, tokenless=tokenless)
    worker.connect()
    worker.hears(ack(broker="new", recovering=True))
    late = worker.asks(pin=8, tokenless=tokenless)
    worker.wait(1)
    assert [part.waiting for part in worker.said(Hello) if part.waiting] == worker.said(Acquire) == []

    worker.hears(ack(broker="new"))
    assert [(asked.pin, asked.waited_s) for asked in worker.said(Acquire)] == [(7, 1), (8, 1)]
    assert (early.replica, late.replica) == ("", "")


def test_a_pin_is_confirmed_by_the_answer_to_the_beat_behind_it():
    worker = SessionStage()

    worker.session.pin(Pin(7, A), print, worker.now)
    assert (worker.said(Pin | Beat), worker.session.due) == ([Pin(7, A), Beat(1)], [])
    worker.hears(ack(1))
    assert worker.session.due == [print]


def test_it_avoids_a_replica_that_it_could_not_reach_unless_that_is_the_last():
    worker = SessionStage()

    worker.releases(worker.runs(A), Outcome.UNREACHABLE)
    assert worker.asks().acquire.exclude == (A,)
    assert worker.asks(exclude=(B,)).acquire.exclude == (B,)
    worker.wait(1.1)
    assert worker.asks().acquire.exclude == ()
