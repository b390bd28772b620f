"""A worker's leases on a fallback server, and the usage that it reports without a release."""

import pytest
from msgspec.structs import replace

from capq.protocol.enums import Outcome, RefusalReason
from capq.protocol.messages import (
    Acquire,
    Grant,
    Hello,
    PoolRoute,
    Release,
    Routes,
    Running,
    Usage,
    UsageReport,
)
from testbed.core.stage import POOL, A, B, SessionStage, T, ack, acquire

USAGE = Usage(10, 2, 7)


def worker_with(fallback, *arguments):
    worker = SessionStage(*arguments)
    route = PoolRoute(POOL, "/", (A, B), max_waiting=4, queue_timeout_s=60, fallback=fallback)
    worker.hears(Routes((route,)))
    return worker


def test_in_touch_it_waits_for_the_broker_unless_it_needs_no_slot():
    worker = worker_with(B)

    paid, free = worker.asks(to_fallback=True), worker.asks(to_fallback=True, tokenless=True)

    assert (paid.replica, free.replica) == ("", B)
    assert worker.session.outbox == [paid.acquire]
    worker.hears(Grant(paid.acquire.lease, B))
    assert (paid.replica, paid.rank) == (B, None)


@pytest.mark.parametrize("on_broker_loss", ["share", "wait", "abort"])
def test_out_of_touch_it_starts_alone_and_is_never_aborted(on_broker_loss):
    worker = worker_with(B, on_broker_loss)
    behind, early = worker.asks(), worker.asks(to_fallback=True)

    worker.stream_breaks()
    late = worker.asks(to_fallback=True)
    worker.wait(2 * T)

    assert [(each.replica, each.aborted) for each in (behind, early, late)] == [
        ("", False),
        *[(B, False)] * 2,
    ]
    worker.connect()
    declared = [each for part in worker.said(Hello) for each in part.running]
    assert declared == [Running(early.acquire, B), Running(late.acquire, B)]


def test_it_is_declared_to_a_broker_that_is_recovering():
    worker = worker_with(B, "wait")
    worker.connect()
    worker.hears(ack(recovering=True))

    lease = worker.asks(to_fallback=True)

    assert (worker.said(Acquire), worker.said(Running)) == ([], [Running(lease.acquire, B)])


def test_it_uses_no_share_of_a_replica_with_the_same_url_and_says_nothing_of_it():
    worker = worker_with(B, "share", {B: 1})
    worker.stream_breaks()

    worker.asks(to_fallback=True)
    worker.releases(worker.asks(to_fallback=True), Outcome.UNREACHABLE)

    assert [worker.asks().replica for _ in range(2)] == [B, ""]


def test_without_a_fallback_or_a_broker_it_is_refused():
    worker = worker_with("")
    worker.stream_breaks()

    assert worker.asks(to_fallback=True).refusal.reason is RefusalReason.NO_REPLICA


def test_its_usage_is_reported_when_the_broker_is_back():
    worker = worker_with(B)
    worker.stream_breaks()
    worker.session.release(worker.asks(tenant="team", to_fallback=True), Outcome.SERVED, USAGE, worker.now)

    worker.connect()

    assert worker.said(UsageReport) == [UsageReport(1, "team", POOL, "", 1, *USAGE)]


def test_a_report_goes_at_once_and_is_repeated_until_it_is_stored():
    worker, report = SessionStage(), UsageReport(1, "team", POOL, "m", 1, *USAGE, estimated_requests=1)

    worker.session.report_usage(acquire(model="m", tenant="team"), USAGE, worker.now)
    assert worker.said(UsageReport) == [report]

    worker.connect()
    worker.wait(0.5)
    worker.hears(ack(1))
    worker.connect()
    assert worker.said(UsageReport) == [report]
    worker.hears(replace(ack(), stored_serial=1))
    worker.connect()
    assert worker.said(UsageReport) == []


def test_a_waiter_that_gives_up_pays_nothing_for_a_grant_that_is_on_its_way():
    worker = SessionStage()

    worker.releases(worker.asks(), Outcome.UNSPECIFIED)

    assert worker.said(Release) == [Release(1, is_untaken=True)]


def test_usage_that_is_added_up_is_as_old_as_its_first_request():
    """Else the spool would never write it, while requests go on."""
    worker = worker_with(B)
    worker.stream_breaks()
    for _ in range(3):
        worker.wait(1)
        worker.releases(worker.asks(to_fallback=True))
    assert worker.session.usage.oldest_at == 1

    worker.connect()

    assert (worker.session.usage.oldest_at, len(worker.said(UsageReport))) == (1, 1)
