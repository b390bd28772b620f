"""What the person on call is told must be true. Most of these were once told wrongly."""

import itertools
import math
import struct

import pytest

from capq.broker.core import Probe
from capq.config.pools import PoolConfig
from capq.protocol.enums import Outcome
from capq.protocol.messages import BATCH_PRIORITY
from capq.v1 import broker_pb2 as pb
from testbed.core.decoding import TOKENS, URLS, Decoding
from testbed.core.observed import Observed
from testbed.core.observed_traffic import Traffic
from testbed.core.stage import POOL, A, B

pytestmark = pytest.mark.anyio

SICK = URLS[1]
_numbers = itertools.count(1)


def hashed():
    return {"block_hashes": struct.pack("<Q", next(_numbers)), "block_ends": struct.pack("<I", 400)}


@pytest.mark.parametrize(
    ("placement", "fields"),
    [
        ("cache-aware", hashed),
        ("cache-aware", dict),
        ("least-loaded", lambda: {"conversation": next(_numbers) % 9 + 1}),
        ("least-loaded", lambda: {"streaming": False}),
        ("round-robin", dict),
    ],
)
async def test_a_replica_that_decodes_slowly_is_named_gets_less_work_and_heals(placement, fields):
    fleet = Decoding(placement=placement)
    fleet.run(10, 8, fields)
    assert not fleet.findings()

    fleet.token_s[SICK] = 0.6
    fleet.run(40, 8, fields)
    first = fleet.findings()[0]
    assert first.subject == SICK
    assert "gets less work" in first.text or not fields().get("streaming", True)
    fleet.run(30, 8, fields)
    assert 1 <= fleet.placed[SICK] <= 3

    fleet.token_s[SICK] = 0.03
    fleet.run(10, 8, fields)
    fleet.run(10, 8, fields)
    assert not fleet.findings()
    assert fleet.placed[SICK] > 15


@pytest.mark.parametrize("token_s", [0.6, 2, math.inf])
async def test_a_slow_replica_is_named_though_all_its_clients_give_up(token_s):
    fleet = Decoding()
    fleet.patience_s = 10
    fleet.run(10, 4)

    fleet.token_s[SICK] = token_s
    fleet.run(30, 4)
    assert [each.subject for each in fleet.findings()] == [SICK]
    fleet.run(30, 4)
    assert fleet.placed[SICK] <= 3


async def test_clients_that_give_up_on_every_replica_alike_blame_none():
    fleet = Decoding()
    fleet.patience_s = 10
    fleet.run(10, 2)

    fleet.token_s = dict.fromkeys(URLS, 0.6)
    for _ in range(12):
        fleet.run(5, 2)
        assert not [each for each in fleet.findings() if each.subject in URLS]


@pytest.mark.parametrize(("slowdown", "is_named"), [(math.inf, True), (20, False)])
async def test_a_replica_that_hangs_with_only_batch_work_is_named(slowdown, is_named):
    fleet = Traffic(2, 4, spread=0.1)
    fleet.slowdown[fleet.urls[0]] = slowdown
    for _ in range(40):
        fleet.request("batch", priority="batch")

    fleet.run(45)
    assert not fleet.findings()
    fleet.run(30)

    assert [each.subject for each in fleet.findings()] == [fleet.urls[0]] * is_named


async def test_a_pool_that_is_emptied_stops_naming_its_slow_replica():
    fleet = Decoding()
    fleet.run(10, 8, dict)
    fleet.token_s[SICK] = 0.6
    fleet.run(40, 8, dict)
    fleet.run(120)

    def lagging():
        views = fleet.core.views
        return [url for pool in views.fleet(fleet.now).pools for url in views.lags(pool, fleet.now)]

    assert lagging() == [SICK]
    fleet.core.configure({POOL: PoolConfig(), "other": PoolConfig(replicas=[SICK])}, fleet.now)
    fleet.wait(2)

    assert lagging() == []


async def test_streams_with_a_limit_show_a_slow_replica_before_any_ends_and_it_still_takes_the_overflow():
    fleet = Decoding()
    fleet.run(10, 8, lambda: {"max_tokens": TOKENS})
    fleet.token_s[SICK] = 6

    fleet.run(15, 8, lambda: {"max_tokens": TOKENS})

    assert "or more a token" in fleet.findings()[0].text
    for _ in range(24):
        fleet.request()
    assert fleet.pool().in_flight == 24


@pytest.mark.parametrize("fields", [{}, {"priority": BATCH_PRIORITY}], ids=["others", "batch"])
async def test_a_replica_that_is_slow_for_its_load_is_not_sick(fields):
    fleet = Decoding(capacity=32)
    fleet.is_step_per_stream = True
    fleet.run(10, 1.5)

    for _ in range(16):
        fleet.request(replica=SICK, **fields)
    for _ in range(4):
        fleet.request(replica=SICK, max_tokens=TOKENS)

    for _ in range(30):
        fleet.run(1, 0.5, lambda: {"exclude": (SICK,)})
        assert pb.SUSPECT_REPLICA not in [each.suspect for each in fleet.findings()]


async def test_a_replica_that_is_slow_for_its_long_prompts_is_not_sick():
    fleet = Decoding()
    fleet.run(10, 2)
    fleet.token_s[SICK] = 0.15

    fleet.run(20, 0.5, lambda: {"replica": SICK, "prompt_bytes": 200_000})

    assert not fleet.findings()


async def test_a_replica_whose_streams_wait_for_a_long_prefill_is_not_sick():
    fleet = Decoding()
    fleet.run(10, 2)
    fleet.request(replica=SICK)
    fleet.streams.popitem()  # Its first token does not come.
    fleet.token_s[SICK] = 0.3

    for _ in range(3):
        fleet.request(replica=SICK)
    fleet.run(14, 2, lambda: {"exclude": (SICK,)})

    assert not any(each.lag.per_token for each in fleet.pool().replicas)


@pytest.mark.parametrize("then", ["stays", "is drained", "is removed"])
async def test_a_stream_that_stops_is_told_for_as_long_as_it_hangs(then):
    fleet = Decoding()
    fleet.token_s[SICK] = math.inf
    fleet.request(replica=SICK)
    fleet.run(12)
    if then != "stays":
        others = [{"url": url} for url in URLS if url != SICK]
        replicas = others + [{"url": SICK, "drained": True}] * (then == "is drained")
        fleet.core.configure({POOL: PoolConfig(replicas=replicas, capacity=8)}, fleet.now)

    for _ in range(10):
        fleet.run(8, 0.4)
        first = fleet.findings()[0]
        assert (first.subject, first.severe) == (SICK, True)
        assert "--move" in first.advice or (then == "stays" and "has sent nothing" in first.text)


@pytest.mark.parametrize("patience_s", [2, 10, 15])
@pytest.mark.parametrize("replicas", [1, 3])
async def test_a_replica_whose_clients_all_leave_has_given_no_first_token(replicas, patience_s):
    fleet = Traffic(replicas, 4)
    fleet.load(0.15, streaming=True)
    fleet.run(15)
    fleet.slowdown[fleet.urls[0]], fleet.patience_s = math.inf, patience_s
    fleet.run(30)

    for _ in range(10):
        fleet.run(2)
        text = fleet.findings()[0].text
        assert text.startswith((f"{fleet.urls[0]} has given no first token", f"{fleet.urls[0]} has sent no"))


async def test_each_request_of_a_burst_has_a_reason_for_its_wait():
    fleet = Observed({A: 8})
    for number in range(30):  # They arrive in one batch, so no clock tells them apart.
        fleet.ask("", request_id=str(number))
    for _ in range(30):
        fleet.wait(0.2)
        fleet.serve(1)

    for number in range(8, 30):
        why = (await fleet.call("Explain", request_id=str(number))).why_waited
        assert "free slot" in why
        assert "came after" not in why


async def test_a_retried_request_took_as_long_as_its_client_waited():
    fleet = Observed({A: 1, B: 1})
    other = fleet.ask("", request_id="other", replica=A)
    first = fleet.ask("", request_id="retried", replica=A)
    fleet.wait(5)
    fleet.end(other)
    fleet.wait(7)
    fleet.end(first, Outcome.FAILED)
    second = fleet.ask("", request_id="retried", is_retry=True, waited_s=5.0, exclude=(A,))
    fleet.wait(2)
    assert (await fleet.call("ListLeases")).leases[0].duration_s == pytest.approx(14)
    fleet.end(second)

    slowest = (await fleet.call("ListRecentRequests", order=pb.REQUEST_ORDER_DURATION)).requests[0]

    assert (slowest.retried, slowest.duration_s) == (False, pytest.approx(14))
    assert (await fleet.call("Explain", request_id="retried")).summary.duration_s == pytest.approx(14)


async def test_a_flooding_tenant_is_named_beside_a_lost_replica():
    fleet = Traffic(4, 4)
    fleet.probe(fleet.urls[1], Probe.FAILED, times=5)
    fleet.load(0.3)
    fleet.load(3, ["batch"])
    fleet.run(6)

    assert [each.subject for each in fleet.findings("code")] == [fleet.urls[1], "batch", "code"]


async def test_a_pool_that_has_recovered_from_a_flood_is_not_told_to_grow():
    fleet = Observed({A: 2, B: 2})
    fleet.ask_many(200, "")
    fleet.wait(3)
    fleet.observer.sample_demand(fleet.observer.fleet())
    assert "Add replicas: its load calls for" in fleet.observer.status().findings[0].advice

    fleet.serve(195)
    assert fleet.observer.status().findings[0].advice == "Add replicas if this goes on."
    fleet.serve(5)
    assert fleet.observer.status().findings[0].advice.startswith("Nothing waits now")


async def test_a_new_broker_tells_that_no_frontend_has_come():
    fleet = Observed()
    fleet.peer.breaks()
    assert not fleet.observer.status().findings

    fleet.now += 6
    for _ in range(50):
        fleet.now += 0.1
        fleet.core.tick(fleet.now)

    status = fleet.observer.status()
    assert status.findings[0].text.startswith("No frontend is connected")
    assert pb.SUSPECT_QUEUE in status.unchecked


async def test_a_suspect_is_unchecked_until_there_is_something_to_judge_it_by():
    fleet = Observed({A: 2})
    assert list(fleet.observer.status().unchecked) == [pb.SUSPECT_TENANT, pb.SUSPECT_CACHE]

    fleet.answer(12, cached_tokens=50)

    assert list(fleet.observer.status().unchecked) == [pb.SUSPECT_TENANT]
