"""How busy plain services are kept, with exponential service times and as many users as slots."""

import argparse
import asyncio
import random
import time

import aiohttp
import uvloop
from aiohttp import web

from benchmarks.routers import free_port, router

REPLICAS, SLOTS = 4, 4


class Service:
    """A plain service. Requests past its slots queue, as in a server with a pool of workers."""

    def __init__(self, mean_s):
        self.mean_s = mean_s
        self.slots = asyncio.Semaphore(SLOTS)
        self.served = []  # (start, end)

    async def work(self, _):
        async with self.slots:
            start = time.monotonic()
            await asyncio.sleep(random.expovariate(1 / self.mean_s))
            self.served.append((start, time.monotonic()))
        return web.Response(text="done")

    async def listen(self, port):
        app = web.Application()
        app.router.add_post("/work", self.work)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port).start()
        return runner


async def slot_use(url, services, seconds):
    start = time.monotonic()
    end = start + seconds

    async def user(http):
        while time.monotonic() < end:
            async with http.post(f"{url}/work") as response:
                await response.read()

    async with aiohttp.ClientSession(raise_for_status=True) as http:
        await asyncio.gather(*(user(http) for _ in range(REPLICAS * SLOTS)))
    busy_s = sum(min(to, end) - min(since, end) for service in services for since, to in service.served)
    return busy_s / (seconds * REPLICAS * SLOTS)


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mean-s", type=float, default=0.1)
    parser.add_argument("--seconds", type=float, default=20)
    args = parser.parse_args()
    services = {free_port(): Service(args.mean_s) for _ in range(REPLICAS)}
    runners = [await service.listen(port) for port, service in services.items()]
    capq = router("capq", [f"http://127.0.0.1:{port}" for port in services], SLOTS)
    [url] = await asyncio.to_thread(capq.__enter__)  # this loop answers its probes meanwhile
    try:
        print(f"slots busy: {await slot_use(url, services.values(), args.seconds):.1%}")
    finally:
        capq.__exit__(None, None, None)
        for runner in runners:
            await runner.cleanup()


if __name__ == "__main__":
    uvloop.run(main())
