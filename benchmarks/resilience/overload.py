"""Goodput, the answers a second that reach a client who still wants them, as load rises past capacity."""

import argparse
import asyncio
import contextlib
import math
import time
from random import Random

from benchmarks.resilience.rig import audited_lab
from benchmarks.size import sized
from testbed.client import Client
from testbed.load import taking

REPLICAS, CAPACITY, TAKES_S = 2, 4, 0.4
MAX_PER_S = REPLICAS * CAPACITY / TAKES_S
LOADS = sized((1, 2, 10), (2,))
WARM_UP_S = sized(4, 0)

CASES = {
    "clients wait; default queue": (math.inf, {}),
    "clients leave after 2 s; default queue": (2, {}),
    "clients leave after 2 s; timeouts.queue=1": (2, {"defaults.timeouts.queue": 1}),
    "clients leave after 2 s; max_waiting=16": (2, {"defaults.max_waiting": 16}),
}


async def goodput(stack, per_s, patience_s, seconds):
    """Measures answers a second, under Poisson arrivals that do not wait for answers."""
    served_at, random = [], Random(0)

    async def ask():
        client = Client(stack.frontend.url)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(patience_s if patience_s < math.inf else None):
                    if (await client.post()).status == 200:
                        served_at.append(time.monotonic())
        finally:
            await client.close()

    tasks, due_at = [], time.monotonic()
    counted_from = due_at + WARM_UP_S
    while (due_at := due_at + random.expovariate(per_s)) < counted_from + seconds:
        await asyncio.sleep(due_at - time.monotonic())
        tasks.append(asyncio.create_task(ask()))
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    await stack.broker.until(in_flight=0, waiting=0)
    return sum(0 <= at - counted_from < seconds for at in served_at) / seconds


async def main(seconds):
    print(f"{REPLICAS} x {CAPACITY} slots and {TAKES_S} s a request can serve {MAX_PER_S:g} a second")
    for case, (patience_s, settings) in list(CASES.items())[sized(0, -1) :]:
        async with audited_lab() as lab:
            stack = await lab.stack(REPLICAS, capacity=CAPACITY, settings=settings)
            stack.fleet.follow(taking(TAKES_S))
            rates = [await goodput(stack, load * MAX_PER_S, patience_s, seconds) for load in LOADS]
            cells = [f"{load}x: {rate:4.1f}/s" for load, rate in zip(LOADS, rates, strict=True)]
            last = f"{rates[-1] / max(rates):4.0%} of the peak; most open: {max(stack.fleet.peaks)}"
            print(f"{case:42}", *cells, last, sep="   ", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=12, help="measured at each load")
    asyncio.run(main(parser.parse_args().seconds))
