"""How long each inspection call holds the loop of a large broker: `python -m benchmarks.inspection`."""

import random
import statistics
from functools import partial
from time import process_time

import anyio
import msgspec

from benchmarks.size import sized
from capq.broker.observe.dashboard.api import plain
from capq.broker.observe.methods import InspectionMethods
from capq.broker.observe.observer import KEPT_SAMPLES, Observer
from capq.config.pools import PoolConfig
from capq.config.tenants import TenantConfig
from capq.engines.engine import EngineFacts
from capq.protocol.enums import Outcome
from capq.protocol.messages import Acquire, FirstToken, Release
from capq.sim.core_driver import CoreDriver
from capq.v1 import broker_pb2 as pb

REPLICAS, CAPACITY, FRONTENDS, TENANTS, WAITERS, ENDED = sized(
    (1000, 32, 100, 20, 10_000, 10_000), (8, 32, 2, 2, 9, 9)
)
REPEATS = sized(9, 1)


def busy_broker():
    urls = [f"http://gpu-{number}:8000" for number in range(REPLICAS)]
    pools = {"chat": PoolConfig(replicas=urls, capacity=CAPACITY, max_waiting=2 * WAITERS)}
    driver = CoreDriver(pools)
    driver.core.configure_tenants({f"team-{n}": TenantConfig(keys=[f"key-{n}"]) for n in range(TENANTS)}, 0.0)
    for url in urls:
        driver.bring_up(url, EngineFacts())
    links = [driver.connect(f"session-{n}", name=f"web-{n}:1", frontend=True) for n in range(FRONTENDS)]
    observer = Observer(driver.core, lambda: 2.0)
    for number in range(ENDED + REPLICAS * CAPACITY + WAITERS):
        link, driver.now = random.choice(links), number / 1e5
        tenant = f"team-{number % TENANTS}"
        driver.send(link, Acquire(number, "chat", request_id=f"request-{number}", tenant=tenant))
        if number < ENDED:
            driver.send(link, FirstToken(number, 0.1), Release(number, Outcome.SERVED, 900, 600, 50))
    return observer


async def report(name, work):
    times = []
    for _ in range(REPEATS):
        started = process_time()
        await work()
        times.append(process_time() - started)
    print(f"{name:42} {statistics.median(times) * 1000:5.1f} ms of CPU")


async def main():
    observer = busy_broker()
    methods, status = InspectionMethods(observer), observer.status()
    (pool,) = status.pools
    print(f"{REPLICAS} replicas, {FRONTENDS} frontends, {pool.in_flight} running, {pool.waiting} waiting")

    async def call(method, **fields):
        return (await getattr(methods, method)(getattr(pb, f"{method}Request")(**fields))).SerializeToString()

    async def run(function):
        function()

    def sample():
        observer.sample(observer.fleet())

    await report("GetStatus", partial(call, "GetStatus"))
    await report("WatchStatus, for each further watcher", partial(run, status.SerializeToString))
    await report("The status as JSON for pages", partial(run, lambda: msgspec.json.encode(plain(status))))
    await report("A sample, every two seconds", partial(run, sample))
    for _ in range(KEPT_SAMPLES):
        sample()
    await report("GetHistory", partial(call, "GetHistory"))
    for method in ("ListWaiters", "ListLeases", "ListFrontends"):
        await report(method, partial(call, method))
    token = pb.ListLeasesResponse.FromString(await call("ListLeases")).next_page_token
    await report(
        "ListLeases, a later page of 1,000", partial(call, "ListLeases", page_size=1000, page_token=token)
    )
    await report("Explain", partial(call, "Explain", request_id=f"request-{ENDED}"))


if __name__ == "__main__":
    anyio.run(main)
