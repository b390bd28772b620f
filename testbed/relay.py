"""A TCP relay that can delay bytes, go silent or drop its connections."""

import asyncio
import contextlib
import time

from testbed.sockets import LOOPBACK, close_server, reset


class Direction:
    """Bytes going one way. Those that are held back are delivered, in order, on `resume`."""

    def __init__(self):
        self.delay_s = 0
        self.bytes_read = 0
        self._flowing = asyncio.Event()
        self._flowing.set()

    def hold(self):
        self._flowing.clear()

    def resume(self):
        self._flowing.set()

    async def carry(self, reader, writer):
        in_transit = asyncio.Queue()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._deliver(in_transit, writer))
            with contextlib.suppress(OSError):
                while data := await reader.read(1 << 16):
                    self.bytes_read += len(data)
                    in_transit.put_nowait((time.monotonic() + self.delay_s, data))
            in_transit.put_nowait((time.monotonic() + self.delay_s, b""))

    async def _deliver(self, in_transit, writer):
        while not writer.is_closing():
            due, data = await in_transit.get()
            await asyncio.sleep(due - time.monotonic())
            await self._flowing.wait()
            if not data:
                writer.close()
            elif not writer.is_closing():
                writer.write(data)


class Relay:
    """Stands between callers and `target`. `requests` flow to the target, and `replies` from it."""

    def __init__(self, target):
        self.target = target
        self.requests = Direction()
        self.replies = Direction()
        self.refusing = False
        self.connections_made = 0
        self._links = set()

    async def start(self):
        self._server = await asyncio.start_server(self._accept, LOOPBACK, 0)
        self.address = f"{LOOPBACK}:{self._server.sockets[0].getsockname()[1]}"
        return self

    def go_silent(self):
        """Neither end hears anything more, not even that the other has closed."""
        self.requests.hold()
        self.replies.hold()

    def resume(self):
        self.refusing = False
        self.requests.resume()
        self.replies.resume()

    def drop(self, *, and_refuse=False):
        """Resets every connection, and with `and_refuse` each new one too until `resume`."""
        self.refusing = and_refuse
        for link in self._links:
            link.cancel()

    async def close(self):
        await close_server(self._server)
        self.drop(and_refuse=True)
        await asyncio.gather(*self._links, return_exceptions=True)
        await asyncio.sleep(0)

    def _accept(self, reader, writer):
        if self.refusing:
            reset(writer.transport)
            return
        self.connections_made += 1
        link = asyncio.create_task(self._link(reader, writer))
        self._links.add(link)
        link.add_done_callback(self._links.discard)
        link.add_done_callback(lambda _: reset(writer.transport))

    async def _link(self, near_reader, near_writer):
        host, _, port = self.target.rpartition(":")
        try:
            far_reader, far_writer = await asyncio.open_connection(host, int(port))
        except OSError:
            return
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.requests.carry(near_reader, far_writer))
                tasks.create_task(self.replies.carry(far_reader, near_writer))
        finally:
            reset(far_writer.transport)
