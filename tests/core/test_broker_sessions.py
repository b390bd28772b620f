"""The broker's side of a session."""

from msgspec.structs import replace

from capq.protocol.enums import Outcome, RefusalReason
from capq.protocol.messages import Ack, Acquire, Beat, Goodbye, Hello, Pin, Running
from testbed.core.rig import Rig, prompt
from testbed.core.stage import MARGIN, A, B, BrokerStage, Peer, T, acquire, running


def test_a_release_passes_the_slot_on_once_however_often_it_is_sent():
    broker = BrokerStage({A: 1})
    ann = broker.hello("ann")

    ann.asks(1, 2, 3)
    assert ann.grants() == {1: A}
    ann.releases(1)
    ann.releases(1)
    assert ann.grants() == {2: A}


def test_a_release_that_crosses_its_grant_frees_the_slot():
    broker = BrokerStage({A: 1})
    ann = broker.hello("ann")

    ann.asks(1)
    ann.releases(1, Outcome.UNSPECIFIED)
    assert (ann.grants(), broker.in_flight()) == ({1: A}, 0)


def test_a_broken_stream_frees_nothing_until_the_session_expires():
    broker = BrokerStage({A: 1})
    ann, bob = broker.hello("ann"), broker.hello("bob")
    ann.asks(1, 2)
    bob.asks(1)

    ann.breaks()
    broker.wait(T + MARGIN - 0.1)
    assert bob.grants() == {}
    broker.wait(0.2)
    assert bob.grants() == {1: A}


def test_only_a_beat_keeps_a_session_alive():
    broker = BrokerStage({A: 1})
    ann = broker.hello("ann")

    broker.wait(T, silent=[ann])
    ann.asks(1)
    broker.wait(MARGIN + 0.1, silent=[ann])
    assert (ann.link.closed, broker.in_flight()) == (True, 0)


def test_a_goodbye_frees_at_once():
    broker = BrokerStage({A: 1})
    ann, bob = broker.hello("ann"), broker.hello("bob")
    ann.asks(1)
    bob.asks(1)

    ann.says(Goodbye())
    assert bob.grants() == {1: A}


def test_a_hello_replaces_what_the_broker_knew():
    broker = BrokerStage({A: 2})
    old = broker.hello("ann", 1)
    old.asks(1, 2, 3)

    new = broker.hello("ann", 2, running=(running(2),), waiting=(acquire(4), acquire(5)))
    assert (new.grants(), old.link.closed) == ({4: A}, True)
    old.releases(2)
    assert new.grants() == {}


def test_a_first_token_that_came_during_a_reconnect_is_learned_from_the_hello():
    rig = Rig([4]).learn()
    lease = rig.acquire(("long", 100_000))
    declared = Running(Acquire(lease, "p", streaming=True, **prompt(("long", 100_000))), rig.urls[0])

    def pending_prefill_s_after(generation, running):
        rig.connect("s", generation=generation, running=(running,))
        replica = rig.core.views.replica(rig.urls[0], rig.now)
        assert replica.in_flight == 1
        return replica.pending_prefill_s

    assert pending_prefill_s_after(2, declared) > 0.5
    assert pending_prefill_s_after(3, replace(declared, decoding=True)) == 0


def test_a_hello_of_an_older_generation_is_ignored():
    broker = BrokerStage({A: 1})
    new = broker.hello("ann", 3, running=(running(1),))

    late = broker.hello("ann", 2)
    assert (late.link.closed, new.link.closed, broker.in_flight()) == (True, False, 1)


def test_a_hello_takes_effect_with_its_last_part():
    broker = BrokerStage({A: 1})
    broker.hello("ann", 1, running=(running(1),))
    new = Peer(broker)

    new.says(Hello("ann", 2, more=True), Hello(running=(running(2), running(3)), more=True))
    assert (new.hears(Ack), broker.in_flight()) == ([], 1)
    new.says(Hello())
    assert (len(new.hears(Ack)), broker.in_flight()) == (1, 2)


def test_a_waiter_keeps_its_age_through_a_hello():
    broker = BrokerStage({A: 1})
    bob = broker.hello("bob")
    bob.asks(1, 2)

    ann = broker.hello("ann", waiting=(acquire(1, waited_s=5),))
    bob.releases(1)
    assert (ann.grants(), bob.grants()) == ({1: A}, {1: A})


def test_declared_leases_count_even_over_capacity():
    broker = BrokerStage({A: 1})
    ann = broker.hello("ann", running=(running(1), running(2)), waiting=(acquire(3),))

    ann.releases(1)
    assert ann.grants() == {}
    ann.releases(2)
    assert ann.grants() == {3: A}


def test_a_request_that_started_alone_gives_up_the_grant_that_crossed_it():
    broker = BrokerStage({A: 1, B: 1})
    ann = broker.hello("ann", waiting=(acquire(1, replica=A),))

    ann.says(running(1, B))
    assert (broker.in_flight(A), broker.in_flight(B)) == (0, 1)


def test_a_new_broker_grants_nothing_for_its_recovery_window_and_then_says_so():
    broker = BrokerStage({A: 1}, recover=True)
    ann = broker.hello("ann", waiting=(acquire(1),))

    broker.wait(T + MARGIN - 0.1)
    assert (ann.grants(), {ack.recovering for ack in ann.hears(Ack)}) == ({}, {True})
    broker.wait(0.2, silent=[ann])
    assert (ann.grants(), {ack.recovering for ack in ann.hears(Ack)}) == ({1: A}, {False})


def test_a_stalled_broker_reads_its_sockets_before_it_expires_anyone():
    broker = BrokerStage({A: 2})
    ann, bob = broker.hello("ann", running=(running(1),)), broker.hello("bob", running=(running(1),))

    broker.stall(60)
    assert broker.in_flight() == 2
    ann.says(Beat(1))
    broker.wait(MARGIN + 0.1, silent=[ann, bob])
    assert (ann.link.closed, bob.link.closed, broker.in_flight()) == (False, True, 1)


def test_a_broker_that_stalls_through_its_recovery_window_reads_its_sockets_before_it_grants():
    broker = BrokerStage({A: 1}, recover=True)
    ann = broker.hello("ann", waiting=(acquire(1),))

    broker.stall(60)
    bob = broker.hello("bob", running=(running(1),))
    broker.wait(MARGIN + 0.1)
    assert ann.grants() == {}
    bob.releases(1)
    assert ann.grants() == {1: A}


def test_a_pinned_request_waits_for_its_replica():
    broker = BrokerStage({A: 1, B: 1})
    ann, bob = broker.hello("ann", running=(running(1, B),)), broker.hello("bob")

    ann.says(Pin(7, B))
    bob.asks(1, pin=7)
    assert bob.grants() == {}
    ann.releases(1)
    assert bob.grants() == {1: B}


def test_the_queue_has_a_length_and_a_timer():
    broker = BrokerStage({A: 1}, max_waiting=1, timeouts={"queue": 2})
    ann = broker.hello("ann")

    ann.asks(1, 2, 3)
    assert (ann.grants(), ann.refusals()) == ({1: A}, {3: RefusalReason.QUEUE_FULL})
    broker.wait(2.1)
    assert ann.refusals() == {2: RefusalReason.QUEUE_TIMEOUT}
