"""A busy broker asks for fewer, larger batches, and a quiet one adds no delay."""

import asyncio

import pytest

from capq.broker.rpc.batch_gap import BatchGap
from capq.protocol import codec
from capq.protocol.messages import Ack, Grant, Release
from capq.protocol.outbox import Outbox

BATCH_S, MAX_GAP_S = 0.0002, 0.1


def gap_after(gap, now, *, batches, turns, idle_s=0.0):
    for _ in range(turns):
        now += idle_s
        for _ in range(batches):
            gap.arrived(now)
            now += BATCH_S
        gap.turn_ended(now)
    return gap.gap_s


def test_a_lone_session_gets_no_gap_however_busy_it_is():
    assert gap_after(BatchGap(MAX_GAP_S), 0, batches=1, turns=10_000) == 0


def test_a_few_batches_that_meet_in_a_quiet_broker_cause_no_gap():
    assert gap_after(BatchGap(MAX_GAP_S), 0, batches=3, turns=100, idle_s=0.1) == 0


def test_the_gap_grows_with_the_crowd_up_to_its_bound_and_ends_with_it():
    gap = BatchGap(MAX_GAP_S)
    small = gap_after(gap, 0, batches=5, turns=1000)
    large = gap_after(gap, 10, batches=500, turns=100)

    assert 0 < small < large <= MAX_GAP_S
    assert gap_after(gap, 30, batches=1, turns=1) == 0


@pytest.mark.parametrize("message", [Grant(1, "http://a"), Ack(1)])
@pytest.mark.parametrize("gap_s", [0, 0.05])
def test_a_batch_carries_the_gap_beside_its_messages(message, gap_s):
    batch = codec.with_gap(*codec.to_frontend.encode([message]), gap_s)

    assert codec.decode_with_gap(batch) == ([message], gap_s)
    assert codec.to_frontend.decode(batch) == [message]


@pytest.mark.anyio
async def test_the_first_message_goes_at_once_and_those_of_the_gap_go_together(monkeypatch):
    outbox, batches, gap_is_over = Outbox(codec.to_broker), asyncio.Queue(), asyncio.Event()
    next_turn = asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda _: gap_is_over.wait())
    outbox.gap_s, writer = MAX_GAP_S, asyncio.create_task(outbox.drain_into(batches.put))
    for lease in (1, 2, 3):
        outbox.put([Release(lease)])
        await next_turn(0)
    gap_is_over.set()

    assert codec.to_broker.decode(await batches.get()) == [Release(1)]
    assert codec.to_broker.decode(await batches.get()) == [Release(2), Release(3)]
    writer.cancel()
