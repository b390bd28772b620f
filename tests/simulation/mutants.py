"""Shortcuts that look harmless and break the promise. Each returns a context in which it is patched in."""

from unittest.mock import patch

from msgspec.structs import replace

from capq.broker.core.broker import Broker
from capq.broker.core.dispatcher import Dispatcher
from capq.broker.core.shares import Dealer
from capq.client.session import Session
from capq.client.shares import OwnShares
from capq.protocol.messages import Grant, Running

MUTANTS = {}


def mutant(owner, method):
    """The decorated function stands in for the method, and gets the real one as its first argument."""

    def register(stand_in):
        real = getattr(owner, method)

        def patched(*arguments, **options):
            return stand_in(real, *arguments, **options)

        MUTANTS[stand_in.__name__] = lambda: patch.object(owner, method, patched)

    return register


@mutant(Broker, "__init__")
def half_the_recovery_window(start, broker, name, settings, pools, now, *, recover):
    start(broker, name, settings, pools, now, recover=recover)
    broker._recovered_at = (now + broker._recovered_at) / 2


@mutant(Session, "receive")
def using_a_grant_from_an_old_stream(receive, session, stream, messages, now):
    if stream != session.stream:
        stream, messages = session.stream, [each for each in messages if type(each) is Grant]
    receive(session, stream, messages, now)


@mutant(Session, "_acknowledged")
def timing_from_the_acknowledgement(acknowledged, session, ack, now):
    acknowledged(session, ack, now)
    session.covered_until = now + ack.timeout_s


@mutant(Broker, "_hello")
def no_generation_check(hello, broker, link, parts, now):
    if known := broker.sessions.get(parts[0].session):
        known.generation = -1
    hello(broker, link, parts, now)


@mutant(Broker, "_hello")
def a_hello_that_merges(hello, broker, link, parts, now):
    known = broker.sessions.get(parts[0].session)
    kept = (
        [Running(each.acquire, each.replica.url) for each in known.leases.values() if each.replica]
        if known
        else []
    )
    hello(broker, link, [replace(parts[0], running=tuple(kept)), *parts[1:]], now)


@mutant(Dispatcher, "release")
def a_release_that_only_dequeues(release, dispatcher, session, message, now):
    """A cancelled waiter gives up its place, but not a grant that crossed the cancel.

    In the simulation, each request that reached a replica reports usage, so the two can be told apart.
    """
    lease = session.leases.get(message.lease)
    if message.output_tokens or not (lease and lease.replica):
        release(dispatcher, session, message, now)


@mutant(Broker, "disconnect")
def a_broken_stream_frees_tokens(disconnect, broker, link, now):
    for lease in list(link.session.leases.values()) if link.session else ():
        broker.dispatcher.end(lease, now)
    disconnect(broker, link, now)


@mutant(Broker, "_beat")
def expiring_late(beat, broker, session, message, now):
    beat(broker, session, message, now)
    session.expires_at += 1


@mutant(Dealer, "deal")
def raising_a_share_before_the_answer(deal, dealer, replicas):
    for hand in dealer._hands.values():
        dealer._hold(hand, {})
    deal(dealer, replicas)


@mutant(OwnShares, "with_room")
def one_request_on_each_replica(with_room, shares, pool, urls):
    return with_room(shares, pool, urls) or [url for url in urls if not shares.in_use[url]]


@mutant(Broker, "leads")
def ignoring_the_end_of_its_own_lease(_, broker, now):
    """It leads until the store tells it otherwise."""
    return not broker.is_standby


@mutant(Broker, "lease_renewed")
def timing_the_lease_from_the_answer(lease_renewed, broker, sent_at, lease_s, now):
    lease_renewed(broker, now, lease_s, now)


@mutant(Broker, "lease_renewed")
def a_recovery_window_from_start_up(lease_renewed, broker, sent_at, lease_s, now):
    recovered_at = broker._recovered_at
    lease_renewed(broker, sent_at, lease_s, now)
    broker._recovered_at = recovered_at
