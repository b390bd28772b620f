"""How the broker deals shares."""

from capq.protocol.messages import Goodbye, Shares, SharesHeld
from testbed.core.stage import MARGIN, A, B, BrokerStage, T


def join(broker, name, holding=None):
    peer = broker.hello(name, wants_shares=True, shares=holding or {})
    broker.wait(0.1)
    return peer


def accept(broker, peer):
    """Answers the latest deal, and returns it."""
    deal = peer.hears(Shares)[-1]
    peer.says(SharesHeld(deal.version))
    broker.wait(0.1)
    return deal.tokens


def test_a_share_is_raised_only_after_the_lowered_one_has_answered():
    broker = BrokerStage({A: 4})
    ann = join(broker, "ann")
    assert accept(broker, ann) == {A: 4}

    bob = join(broker, "bob")
    assert accept(broker, bob) == {}
    assert bob.hears(Shares) == []
    assert accept(broker, ann) == {A: 2}
    assert accept(broker, bob) == {A: 2}


def test_an_answer_to_an_older_deal_does_not_count():
    broker = BrokerStage({A: 4})
    ann = join(broker, "ann")
    (first,) = ann.hears(Shares)
    bob = join(broker, "bob")

    ann.says(SharesHeld(first.version))
    broker.wait(0.1)
    assert accept(broker, bob) == {}


def test_a_silent_workers_share_is_dealt_again_once_it_has_expired():
    broker = BrokerStage({A: 4})
    ann, bob = (broker.hello(name, wants_shares=True, shares={A: 2}) for name in ("ann", "bob"))
    broker.wait(0.1)
    assert accept(broker, bob) == {A: 2}

    ann.breaks()
    broker.wait(T)
    assert bob.hears(Shares) == []
    broker.wait(MARGIN + 0.1)
    assert accept(broker, bob) == {A: 4}


def test_a_worker_that_returns_after_it_expired_gives_up_what_was_dealt_to_another():
    broker = BrokerStage({A: 4})
    bob = join(broker, "bob")
    assert accept(broker, bob) == {A: 4}

    ann = join(broker, "ann", holding={A: 2})
    assert accept(broker, ann) == {}
    assert accept(broker, bob) == {A: 2}
    assert accept(broker, ann) == {A: 2}


def test_a_goodbye_frees_a_share_at_once():
    broker = BrokerStage({A: 4})
    ann, bob = join(broker, "ann"), join(broker, "bob")

    ann.says(Goodbye())
    broker.wait(0.1)
    assert accept(broker, bob) == {A: 4}


def test_a_new_broker_deals_after_its_recovery_window_and_spreads_what_does_not_divide():
    broker = BrokerStage({A: 1, B: 1}, recover=True)
    workers = [join(broker, name) for name in ("ann", "bob", "cat")]
    assert [worker.hears(Shares) for worker in workers] == [[], [], []]

    broker.wait(T + MARGIN)
    assert [accept(broker, worker) for worker in workers] == [{A: 1}, {B: 1}, {}]


def test_a_worker_that_would_not_use_a_share_gets_none():
    broker = BrokerStage({A: 4})
    waiter, ann = broker.hello("waiter"), join(broker, "ann")

    assert (accept(broker, ann), waiter.hears(Shares)) == ({A: 4}, [])
