"""Writes that wait for others still all arrive, in order."""

import asyncio
from random import Random

import pytest

from capq.frontend.writes import BUSY_REQUESTS, CROWDED_REQUESTS, MAX_PENDING_BYTES, WriteCoalescer
from testbed.waiting import eventually


class Socket:
    def __init__(self):
        self.written = b""

    def write(self, data):
        self.written += data

    def is_closing(self):
        return False


@pytest.mark.anyio
@pytest.mark.parametrize("open_requests", [1, BUSY_REQUESTS, CROWDED_REQUESTS])
async def test_every_mix_of_writes_arrives_in_order(open_requests):
    random, writes = Random(open_requests), WriteCoalescer(range(open_requests))
    sent = {Socket(): b"" for _ in range(5)}

    for _ in range(40):
        for socket in random.choices(list(sent), k=random.randint(1, 4)):
            data = random.randbytes(random.choice([4, 4, 4, MAX_PENDING_BYTES + 1]))
            random.choice([writes.write_now, writes.write, writes.write_event])(socket, data)
            sent[socket] += data
        if random.random() < 0.5:
            await asyncio.sleep(0)
        else:
            await eventually(lambda: all(socket.written == data for socket, data in sent.items()))
