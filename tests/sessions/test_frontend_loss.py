"""A frontend is killed or stopped while it holds slots, under real processes."""

import signal

import pytest

from testbed.client import statuses
from testbed.lab import Stack
from testbed.load import Load, until_in_touch

pytestmark = pytest.mark.anyio


async def test_the_slots_of_a_killed_frontend_go_to_the_one_that_is_under_load(lab):
    stack = await lab.stack(capacity=3, link="remote", frontends=2)
    doomed, survivor = stack.frontends
    await until_in_touch(stack)
    stack.replica.hold()
    await lab.client(doomed.url).send_many(2)
    await stack.replica.until_open(2)
    rest = Stack(lab, stack.broker, [survivor], stack.fleet)

    async with Load(rest, users=5) as load:
        await load.until_turned_over()
        doomed.process.kill()
        await stack.broker.until(sessions=1)
        assert stack.replica.peak == 3
        assert await load.peaks_from_now(at_least=3) == [3]

    assert load.failures == []


async def test_a_stopped_frontend_loses_its_slots_and_declares_its_streams_when_it_wakes(lab):
    stack = await lab.stack(
        capacity=2, link="remote", frontends=2, settings={"frontend.on_broker_loss": "wait"}
    )
    (sleeper, other), process = stack.clients(), stack.frontends[0].process
    stack.replica.hold()
    streams = [(await stack.open_stream(sleeper))[0] for _ in range(2)]
    answers = [await sleeper.send(), *await other.send_many(2)]
    await stack.broker.until(in_flight=2, waiting=3)

    process.signal(signal.SIGSTOP)
    await stack.replica.until_open(4)  # its two streams are covered no longer
    process.signal(signal.SIGCONT)
    await stack.broker.until(sessions=2, in_flight=4, waiting=1)

    for left in (3, 2):
        stack.replica.open[0].answer()
        await stack.broker.until(in_flight=left, waiting=1)
    stack.replica.release()
    assert [(await stream).is_whole_chat_stream for stream in streams] == [True, True]
    assert (await statuses(answers), stack.replica.peak) == ([200] * 3, 4)
