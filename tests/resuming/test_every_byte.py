"""A stream of each API is cut at every byte, and its client gets one whole answer each time."""

import asyncio

import pytest

from testbed.prompts import CHAT
from testbed.writer import MODEL, REQUESTS, WHOLE, events_for, heard, is_question, request, write_whole

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(600)]

AT_ONCE = 32


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    settings = {"defaults.health.eject_after": 1_000_000, "defaults.retry_budget": 10}
    return await shared_lab.stack(
        await shared_lab.replicas(2, models=[MODEL]), capacity=100, settings=settings
    )


@pytest.mark.parametrize("path", REQUESTS)
async def test_a_stream_survives_a_cut_at_any_byte(stack, path):
    lengths, cut_already = [], set()

    def cut_once(call):
        cut = int(call.headers["x-cut"])
        if cut in cut_already or is_question(call):
            return write_whole(call)
        cut_already.add(cut)
        whole = b"".join(events_for(call))
        lengths.append(len(whole))
        call.begin()
        call.write(whole[:cut])
        # An engine may also end its answer properly, but too soon. Before any event that shows nothing.
        return call.end() if cut % 3 == 2 and cut > whole.index(b"\n\n") else call.die()

    async def check(cut):
        answer = await client.post(request(path), path=path, headers={"x-cut": str(cut)})
        assert heard(path, answer) == WHOLE, cut

    stack.fleet.follow(cut_once)
    client = stack.client("h2" if path == CHAT else "h1")
    await check(0)
    cuts = range(1, lengths[0] + 1)
    for start in range(0, len(cuts), AT_ONCE):
        await asyncio.gather(*map(check, cuts[start : start + AT_ONCE]))

    assert len(cut_already) == lengths[0] + 1
