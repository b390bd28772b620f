"""Shortcuts that look harmless and break the promise. Each returns a context in which it is patched in."""

from unittest.mock import patch

from msgspec.structs import replace

from capq.broker.core import Broker
from capq.broker.core.arrivals import Arrivals
from capq.broker.core.devices.sleepers import Member, SharedDevice, SleepState
from capq.broker.core.devices.turns import DeviceTurns
from capq.broker.core.dispatcher import Dispatcher
from capq.broker.core.fleet.limiter import Limiter
from capq.broker.core.preemption import Preemptions
from capq.broker.core.running import RunningLeases
from capq.broker.core.sessions import Sessions
from capq.broker.core.shares import ShareAllocator
from capq.broker.core.tenants.accounts import Account
from capq.broker.core.tenants.usage import UsageBook
from capq.limits.budgets import Budget
from capq.protocol.messages import Acquire, Grant, Release, ReplicaInfo, Running
from capq.session.alone import Alone
from capq.session.limits import OwnLimits
from capq.session.machine import Session
from capq.session.shares import OwnShares
from capq.session.usage import UnstoredUsage
from tests.simulation import store

MUTANTS = {}


def mutant(owner, method):
    """The decorated function stands in for the method, and gets the real one as its first argument."""

    def register(stand_in):
        real = getattr(owner, method)

        def patched(*arguments, **options):
            return stand_in(real, *arguments, **options)

        MUTANTS[stand_in.__name__] = lambda: patch.object(owner, method, patched)

    return register


@mutant(Preemptions, "make_room")
def waiting_for_batch_work_to_end(_, preemptions, queue, now):
    return []


@mutant(Preemptions, "_preempt")
def freeing_a_slot_as_it_is_asked_back(preempt, preemptions, lease, now):
    if not lease.is_preempted:
        lease.replica.limit += 1
        lease.replica.update_free()
    preempt(preemptions, lease, now)


@mutant(Broker, "__init__")
def half_the_recovery_window(start, broker, name, settings, pools, now, **options):
    start(broker, name, settings, pools, now, **options)
    broker._window_s /= 2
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


@mutant(Sessions, "hello")
def no_generation_check(hello, sessions, link, parts, now):
    if known := sessions.streaming.get(parts[0].session):
        known.generation = -1
    hello(sessions, link, parts, now)


@mutant(Sessions, "hello")
def a_hello_that_merges(hello, sessions, link, parts, now):
    known = sessions.streaming.get(parts[0].session)
    kept = (
        [Running(each.acquire, each.replica.url) for each in known.leases.values() if each.replica]
        if known
        else []
    )
    hello(sessions, link, [replace(parts[0], running=tuple(kept)), *parts[1:]], now)


@mutant(Dispatcher, "release")
def a_release_that_only_dequeues(release, dispatcher, session, message, now):
    """A cancelled waiter gives up its place, but not a grant that crossed the cancel.

    In the simulation, each request that reached a replica reports usage, so the two can be told apart.
    """
    lease = session.leases.get(message.lease)
    if message.output_tokens or not (lease and lease.replica):
        release(dispatcher, session, message, now)


@mutant(Broker, "disconnect")
def a_broken_stream_frees_slots(disconnect, broker, link, now):
    for lease in list(link.session.leases.values()) if link.session else ():
        broker._dispatcher.end(lease, now)
    disconnect(broker, link, now)


@mutant(Sessions, "beat")
def expiring_late(beat, sessions, session, message, now):
    beat(sessions, session, message, now)
    session.expires_at += 1


@mutant(ShareAllocator, "allot")
def raising_a_share_before_the_answer(allot, allocator, replicas):
    for holding in allocator._holdings.values():
        allocator._hold(holding, {})
    allot(allocator, replicas)


@mutant(OwnShares, "with_room")
def one_request_on_each_replica(with_room, shares, pool, urls):
    return with_room(shares, pool, urls) or [url for url in urls if url not in shares.in_use]


@mutant(Limiter, "limit")
def a_limit_that_never_falls(limit, limiter, now):
    """It follows a learned capacity only upwards."""
    if not limiter.learner:
        return limit(limiter, now)
    limiter.highest = max(limit(limiter, now), getattr(limiter, "highest", 0))
    return limiter.highest


@mutant(RunningLeases, "end")
def a_release_that_leaves_the_prefill(end, running, lease, release, now):
    """It waits for the frontend to release that slot, though the grant may have crossed a cancel."""
    lease.prefill = None
    end(running, lease, release, now)


@mutant(Session, "_start_prefill")
def a_prefill_that_is_never_declared(start_prefill, session, lease, grant, now):
    prefill = start_prefill(session, lease, grant, now)
    del session.running[prefill.acquire.lease]
    session.shares.ended(prefill.replica)
    return prefill


@mutant(Arrivals, "declare")
def a_declared_fallback_that_stays_unknown(declare, arrivals, session, running, now):
    if not running.acquire.to_fallback:
        declare(arrivals, session, running, now)


@mutant(Alone, "_try")
def a_fallback_that_needs_a_share(try_alone, alone, lease, pool, now):
    return alone._state.shares.by_replica is not None and try_alone(alone, lease, pool, now)


@mutant(UnstoredUsage, "for_new_stream")
def a_report_that_is_sent_only_once(_, usage):
    return usage.take_lines()


@mutant(UsageBook, "stored_serial")
def confirming_what_is_only_received(_, book, session_id):
    return book._serials_of(session_id).received


@mutant(store, "unstored_lines")
def a_store_without_marks(unstored_lines, reports, marks):
    return unstored_lines(reports, {})


@mutant(UnstoredUsage, "all")
def a_spool_without_the_lines(_, usage):
    return list(usage._numbered)


@mutant(UnstoredUsage, "released")
def storing_a_release_that_is_reported_later(released, usage, report, release):
    released(usage, report, release)
    release.is_reported_later = False


@mutant(Session, "release")
def paying_for_a_grant_that_crossed_a_cancel(release, session, *arguments):
    release(session, *arguments)
    for message in (each for each in session.outbox if type(each) is Release and each.is_untaken):
        message.is_untaken = False


@mutant(UsageBook, "read")
def reading_no_marks(read, book, spent, marks, being_written):
    read(book, spent, {}, being_written)


@mutant(UsageBook, "read")
def budgets_from_zero_after_a_restart(read, book, spent, marks, being_written):
    read(book, [], marks, being_written)


@mutant(Budget, "has_room")
def granting_on_what_is_spent_alone(_, budget, at):
    return budget.is_known and budget.spent(at) < budget.limit


@mutant(Budget, "refusal")
def refusing_for_reservations(refusal, budget, lease, at):
    with patch.object(budget, "limit", budget.limit - budget.reserved):
        return refusal(budget, lease, at)


@mutant(Account, "refund")
def a_refund_that_keeps_the_reservation(refund, account, charge, now):
    charge.reservation = charge.reservation and account.budget.reserve(Acquire(), charge.price, 1)
    refund(account, charge, now)


@mutant(OwnLimits, "told")
def each_worker_spends_all_that_is_left(told, limits, spending, now):
    told(limits, replace(spending, workers=1), now)


@mutant(Broker, "leads")
def ignoring_the_end_of_its_own_lease(_, broker, now):
    """It leads until the store tells it otherwise."""
    return not broker.is_standby


@mutant(Broker, "election_renewed")
def timing_the_lease_from_the_answer(election_renewed, broker, sent_at, lease_s, now):
    election_renewed(broker, now, lease_s, now)


@mutant(Broker, "election_renewed")
def a_recovery_window_from_start_up(election_renewed, broker, sent_at, lease_s, now):
    recovered_at = broker._recovered_at
    election_renewed(broker, sent_at, lease_s, now)
    broker._recovered_at = recovered_at


@mutant(SharedDevice, "acted")
def trusting_an_engine_that_says_it_sleeps(acted, device, action, found, *arguments):
    """vLLM says so until the end of a wake, which an earlier broker may have begun."""
    acted(device, action, found, *arguments)
    action.member.has_slept |= action.member.state is SleepState.ASLEEP


@mutant(SharedDevice, "_begin")
def checking_no_sleeper_before_a_wake(begin, device, following, now):
    begin(device, following, now)
    for member in device.members:
        member.is_out_of_the_way = member.state is SleepState.ASLEEP


@mutant(Member, "may_be_working")
def sleeping_without_a_drain(_, member, now):
    return False


@mutant(SharedDevice, "tell_replicas")
def granting_as_the_wake_begins(tell_replicas, device):
    tell_replicas(device)
    if device.is_swapping:
        device._states.set_resting(device.next.replica, is_resting=False)


@mutant(SharedDevice, "_is_busy_beside")
def sleeping_once_the_engine_is_idle(_, device, following, now):
    """It overlooks a request that is granted, and still on its way."""
    for member in device.members:
        member.may_be_working = lambda now, member=member: any(
            now - work.granted_at > 0.1 for work in member.works()
        )
    return False


@mutant(Session, "receive")
def using_a_share_of_a_sleeper(receive, session, stream, messages, now):
    messages = [replace(each, device="") if type(each) is ReplicaInfo else each for each in messages]
    receive(session, stream, messages, now)


@mutant(DeviceTurns, "_follow")
def keeping_a_removed_replica_on_its_device(follow, turns, replica):
    if not replica.device:
        turns._removed.clear()
    follow(turns, replica)


@mutant(DeviceTurns, "_wants")
def waking_only_for_those_in_the_queue(wants, turns, now):
    return [each for each in wants(turns, now) if not each.is_stranded]


@mutant(SharedDevice, "_tidy")
def leaving_a_restarted_engine_awake(tidy, device, now, may_sleep):
    return tidy(device, now, may_sleep=False)
