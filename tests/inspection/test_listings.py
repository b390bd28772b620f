"""The lists of requests and frontends, and their pages."""

import re
from base64 import urlsafe_b64encode
from random import Random

import pytest
from pytest import approx

from capq.broker.core import RECENT_LEASES
from capq.broker.core.views.requests import MAX_TEXT_LENGTH
from capq.broker.errors import RpcError
from capq.broker.observe.methods import MAX_PAGE_SIZE, USUAL_PAGE_SIZE
from capq.cli import explain_view
from capq.protocol.enums import Outcome
from capq.v1 import broker_pb2 as pb
from testbed.core.observed import Observed
from testbed.core.stage import POOL, A, B
from tests.inspection.test_terminal import lines_of

pytestmark = pytest.mark.anyio

LISTS = {"ListWaiters": "waiters", "ListLeases": "leases", "ListRecentRequests": "requests"}


async def ids(fleet, method, **fields):
    answer = await fleet.call(method, **fields)
    return [each.request_id for each in getattr(answer, LISTS[method])], answer.next_page_token


async def test_each_request_is_in_one_list_with_its_age_tenant_and_frontend():
    fleet = Observed(tenants={"search": {}, "ads": {"pools": ["other"]}})
    fleet.peer.link.session.name = "web-1:42"
    first = fleet.ask("search", request_id="first")
    fleet.ask("search", request_id="second")
    fleet.wait(1)
    fleet.ask("ads", request_id="forbidden")
    fleet.ask("search", request_id="third", model="m" * 1000)
    fleet.end(first, prompt_tokens=100, cached_tokens=60)
    fleet.wait(0.5)

    (waiter,) = (await fleet.call("ListWaiters")).waiters
    (holder,) = (await fleet.call("ListLeases")).leases
    refused, served = (await fleet.call("ListRecentRequests")).requests

    assert (waiter.request_id, waiter.tenant, waiter.frontend) == ("third", "search", "web-1:42")
    assert (waiter.age_s, waiter.waited_s, len(waiter.model)) == (approx(0.5), approx(0.5), MAX_TEXT_LENGTH)
    assert (holder.request_id, holder.replica) == ("second", A)
    assert (holder.age_s, holder.waited_s, holder.ran_s) == approx((1.5, 1, 0.5))
    assert (served.outcome, served.cached_tokens, served.ran_s) == (Outcome.SERVED, 60, approx(1))
    assert (refused.state, "may not use pool" in refused.refusal) == ("refused", True)


async def test_a_slow_request_is_found_among_more_quick_ones_than_are_kept():
    fleet = Observed({A: 2})
    slow = fleet.ask("", request_id="slow")
    fleet.wait(1)
    for _ in range(RECENT_LEASES):
        fleet.end(fleet.ask("", request_id="quick"))
    fleet.wait(4)
    fleet.end(slow, Outcome.FAILED, status=504, error="gap_timeout")
    fleet.wait(1)
    fleet.end(fleet.ask("", request_id="last"))

    async def first_two(**fields):
        return (await ids(fleet, "ListRecentRequests", page_size=2, **fields))[0]

    assert await first_two() == ["last", "slow"]
    assert (await first_two(order=pb.REQUEST_ORDER_DURATION))[0] == "slow"
    assert await first_two(filter={"ending": pb.ENDING_TIMED_OUT}) == ["slow"]


async def test_a_key_tells_apart_two_requests_with_one_id():
    fleet = Observed({A: 1, B: 1})
    for url in (A, B):
        fleet.end(fleet.ask("", request_id="same" * 100, replica=url))
        fleet.wait(0.1)
    listed = (await fleet.call("ListRecentRequests")).requests

    explained = [await fleet.call("Explain", request_id=each.request_id, key=each.key) for each in listed]

    assert [each.replica for each in explained] == [B, A]
    assert (await fleet.call("Explain", request_id="same" * 100)).replica == B


async def test_filters_must_all_match():
    fleet = Observed({A: 2, B: 2}, tenants={"x": {}, "y": {}})
    for tenant in "xy":
        for url in (A, B):
            fleet.ask(tenant, request_id=f"{tenant} on {url}", replica=url)

    assert await ids(fleet, "ListLeases", filter={"tenant": "y", "replica": A, "pool": POOL}) == (
        [f"y on {A}"],
        "",
    )
    assert (await fleet.call("ListLeases", filter={"tenant": "x"}, page_size=1)).total == 2
    assert (await fleet.call("ListLeases", filter={"pool": "other"})).total == 0


@pytest.mark.parametrize(
    ("method", "order"),
    [*((each, {}) for each in LISTS), ("ListRecentRequests", {"order": pb.REQUEST_ORDER_DURATION})],
)
async def test_what_stays_in_a_list_is_shown_once_however_the_rest_changes(method, order):
    fleet, random, open_leases = Observed({A: 60}), Random(0), []

    def churn(arrivals, departures):
        for _ in range(arrivals):
            fleet.now += random.choice([0, 0, 0.001])  # a batch arrives at one time
            open_leases.append(fleet.ask("", request_id=str(len(fleet.tenant_of))))
        for _ in range(departures):
            fleet.end(open_leases.pop(random.randrange(len(open_leases))))

    churn(180, 60)
    at_first, _ = await ids(fleet, method, page_size=1000, **order)
    seen, token = await ids(fleet, method, page_size=7, **order)
    while token:
        churn(3, 3)
        page, token = await ids(fleet, method, page_size=7, page_token=token, **order)
        seen += page
    at_last, _ = await ids(fleet, method, page_size=1000, **order)

    stayed = [each for each in at_first if each in at_last]
    assert len(stayed) > 20
    assert [each for each in seen if each in stayed] == stayed
    assert len(seen) == len(set(seen))
    assert method == "ListRecentRequests" or seen == sorted(seen, key=int)


async def test_a_page_has_a_usual_and_a_largest_size():
    fleet = Observed(max_waiting=2000)
    fleet.peer.asks(*range(1, 1200))

    sizes = [len((await fleet.call("ListWaiters", page_size=size)).waiters) for size in (0, 2**32 - 1)]

    assert sizes == [USUAL_PAGE_SIZE, MAX_PAGE_SIZE]


@pytest.mark.parametrize("method", ["ListWaiters", "ListFrontends"])
@pytest.mark.parametrize("content", [None, b"7", b"[1, 2, 3]", b"\xff", b"[" * 100_000], ids=range(5))
async def test_a_bad_page_token_is_named(method, content):
    token = urlsafe_b64encode(content).decode() if content else "é!"

    with pytest.raises(RpcError, match="page_token must be"):
        await Observed().call(method, page_token=token)


async def test_frontends_are_paged_by_name_and_a_broken_link_shows():
    fleet = Observed()
    web = fleet.hello("2", name="web", frontend=True, zone="east")
    fleet.hello("1", name="script").breaks()
    web.asks(1, 2, 3)

    first = await fleet.call("ListFrontends", page_size=2)
    rest = await fleet.call("ListFrontends", page_size=2, page_token=first.next_page_token)

    (_, script), (frontend,) = first.frontends, rest.frontends
    assert (first.total, rest.next_page_token) == (3, "")
    assert (script.name, script.is_frontend, script.connected) == ("script", False, False)
    assert (frontend.zone, frontend.connected, frontend.in_flight, frontend.waiting) == ("east", True, 1, 2)


async def test_a_retried_request_is_explained_with_its_outcome_and_its_own_attempts():
    fleet = Observed({A: 1, B: 1})
    for replica, outcome, is_retry in [
        (A, Outcome.FAILED, False),  # another request, whose caller chose the same id
        (A, Outcome.UNREACHABLE, False),
        (B, Outcome.FAILED, True),
    ]:
        fleet.end(fleet.ask("", request_id="same", replica=replica, is_retry=is_retry), outcome)
        fleet.wait(0.1)

    answer = await fleet.call("Explain", request_id="same")

    assert (answer.state, answer.outcome, answer.replica) == ("finished", Outcome.FAILED.value, B)
    assert [(each.replica, each.outcome) for each in answer.earlier_attempts] == [
        (A, Outcome.UNREACHABLE.value)
    ]
    assert [each.retried for each in (await fleet.call("ListRecentRequests")).requests] == [
        False,
        True,
        False,
    ]
    text = "\n".join(lines_of(explain_view.explanation(answer), 200))
    assert re.search(rf"Attempt 1 +{A} failed: .* connect.*State +finished.*End +failed", text, re.DOTALL)
