"""The core under an election, with the test speaking for the store."""

import pytest

from capq.broker.core import Broker, Link, Probe
from capq.config.broker import BrokerConfig
from capq.protocol.enums import Outcome
from capq.protocol.messages import Ack, Beat
from testbed.core.stage import MARGIN, A, BrokerStage, T, acquire, pools, running

LONG_S = 1000


@pytest.fixture
def stage():
    stage = BrokerStage({})
    stage.core = Broker("broker", BrokerConfig(elect="etcd://store/name"), pools({A: 1}), 0, recover=True)
    stage.probe(A, Probe.PASSED)
    return stage


def renew(stage, lease_s, sent_ago_s=0):
    stage.core.election_renewed(stage.now - sent_ago_s, lease_s, stage.now)


def lead(stage, lease_s):
    renew(stage, LONG_S)
    stage.wait(T + MARGIN + 0.2)
    renew(stage, lease_s)


def test_a_standby_takes_no_session_and_no_lease(stage):
    stage.wait(2 * (T + MARGIN))
    peer, link = stage.hello("one"), Link()
    stage.core.open_lease(link, "unary", acquire(), stage.now)
    stage.flush()

    assert (peer.link.closed, peer.inbox, link.closed) == (True, [], True)
    assert not stage.core.renew_lease("unary", A, 30, stage.now)


def test_the_recovery_window_starts_at_election(stage):
    stage.wait(2 * (T + MARGIN))
    renew(stage, LONG_S)
    peer = stage.hello("one")
    peer.asks(1)

    stage.wait(T + MARGIN - 0.2)
    assert peer.grants() == {}
    stage.wait(0.4)
    assert peer.grants() == {1: A}


@pytest.mark.parametrize("message", [Beat(1), acquire(1)], ids=["beat", "acquire"])
def test_a_leader_that_wakes_after_its_lease_says_nothing_more(stage, message):
    lead(stage, 1)
    peer = stage.hello("one")
    peer.inbox.clear()

    stage.now += 1  # it reads its socket before any timer runs
    peer.says(message)

    assert (peer.link.closed, peer.inbox, stage.core.is_standby) == (True, [], True)


def test_a_unary_lease_is_not_granted_after_the_end_of_the_election_lease(stage):
    lead(stage, 1)
    waiting, late = Link(), Link()
    assert stage.core.renew_lease("running", A, LONG_S, stage.now)
    stage.core.open_lease(waiting, "waiting", acquire(), stage.now)

    stage.now += 1
    stage.core.close_lease("running", Outcome.SERVED, stage.now)
    stage.flush()
    stage.core.open_lease(late, "late", acquire(), stage.now)
    stage.flush()

    assert [(link.closed, stage.inboxes[link]) for link in (waiting, late)] == [(True, [])] * 2


def test_an_answer_that_comes_too_late_elects_nobody(stage):
    renew(stage, 4, sent_ago_s=3.5)

    assert stage.core.is_standby


def test_a_second_term_starts_with_nothing_from_the_first(stage):
    lead(stage, 1)
    peer = stage.hello("one", generation=5, running=(running(1),), waiting=(acquire(2),))
    (first,) = peer.hears(Ack)
    assert stage.core.renew_lease("unary", A, LONG_S, stage.now)

    stage.now += 1
    renew(stage, LONG_S)  # the store's lease never ended, but ours did

    assert (stage.in_flight(), stage.core._sessions.all()) == (0, [])
    (second,) = stage.hello("one", generation=6).hears(Ack)
    assert second.recovering
    assert second.broker != first.broker
