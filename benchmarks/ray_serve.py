"""Ray's benchmark for its capacity queue, with capq's router beside that one and Ray's default.

A closed loop: two slots a replica, exponential service times, and as many users as slots. A router that
costs nothing keeps every slot busy, and adds nothing to the service time.

    python -m benchmarks.ray_serve
"""

import argparse
import asyncio
import dataclasses
import logging
import statistics
import time
from random import Random

import psutil

from benchmarks.resilience.rig import audited_lab
from benchmarks.size import sized
from testbed.outside.ray_cluster import local_cluster
from testbed.waiting import eventually

SLOTS = 2
WARM_UP_S = sized(3, 0)
QUEUE_ROUTER = "ray.serve.experimental.capacity_queue_router:CapacityQueueRouter"
QUEUE_ACTOR = "ray.serve.experimental.capacity_queue:CapacityQueue"
COLUMNS = ("router", "requests/s", "slot use", "p50", "p99", "added, mean", "added, p99", "CPU per grant")


class Sleeper:
    async def __call__(self, seconds):
        started_at = time.monotonic()  # one host, so one clock
        await asyncio.sleep(seconds)
        return started_at, time.monotonic()


@dataclasses.dataclass
class Request:
    sent_at: float
    started_at: float
    ended_at: float
    answered_at: float


def routers(broker_address):
    """Returns the deployment options for each router."""
    from ray.serve.config import DeploymentActorConfig, RequestRouterConfig

    def router(name, **kwargs):
        config = RequestRouterConfig(request_router_class=name, request_router_kwargs=kwargs)
        return {"request_router_config": config}

    queue = DeploymentActorConfig(
        name="queue",
        actor_class=QUEUE_ACTOR,
        init_kwargs={"acquire_timeout_s": 0.5, "token_ttl_s": 5},
        actor_options={"num_cpus": 0},
    )
    return {
        "default": {},
        "capacity-queue": router(QUEUE_ROUTER, capacity_queue_actor_name="queue")
        | {"deployment_actors": [queue]},
        "capq": router("capq.ray.CapqRouter", broker=broker_address),
    }


async def user(handle, random, mean_s, requests, stop):
    while not stop.is_set():
        sent_at = time.monotonic()
        started_at, ended_at = await handle.remote(random.expovariate(1 / mean_s))
        requests.append(Request(sent_at, started_at, ended_at, time.monotonic()))


async def measure(name, options, queue_process):
    """Returns the cells of a row. Each handle has a router of its own, as each real caller does."""
    from ray.serve.handle import DeploymentHandle

    handles = [DeploymentHandle("Sleeper", name) for _ in range(options.routers)]
    slots, requests, stop = SLOTS * options.replicas, [], asyncio.Event()
    await asyncio.gather(*(handle.remote(0) for handle in handles))
    async with asyncio.TaskGroup() as users:
        for seed in range(slots):
            users.create_task(
                user(handles[seed % len(handles)], Random(seed), options.mean_s, requests, stop)
            )
        await asyncio.sleep(WARM_UP_S)
        start, cpu_before_s = time.monotonic(), cpu_s(queue_process)
        await asyncio.sleep(options.seconds)
        await eventually(lambda: sum(each.sent_at >= start for each in requests) > 1)  # p99 needs two.
        end, cpu_used_s = time.monotonic(), cpu_s(queue_process) - cpu_before_s
        stop.set()

    busy_s = sum(max(0, min(each.ended_at, end) - max(each.started_at, start)) for each in requests)
    counted = [each for each in requests if start <= each.sent_at < end]
    latencies = [each.answered_at - each.sent_at for each in counted]
    added = [each.answered_at - each.sent_at - (each.ended_at - each.started_at) for each in counted]
    return (
        f"{len(counted) / (end - start):.1f}",
        f"{busy_s / slots / (end - start):.1%}",
        *(f"{1000 * s:.1f} ms" for s in (statistics.median(latencies), p99(latencies))),
        *(f"{1000 * s:.1f} ms" for s in (statistics.mean(added), p99(added))),
        f"{1e6 * cpu_used_s / len(counted):.0f} µs" if queue_process else "",
    )


def p99(values):
    return statistics.quantiles(values, n=100)[-1]


def cpu_s(process):
    """Returns the CPU time of the whole process, with what it spends on heartbeats and idle threads."""
    return sum(process.cpu_times()[:2]) if process else 0


def queue_actor():
    children = psutil.Process().children(recursive=True)
    return next(child for child in children if child.name().startswith("ray::CapacityQ"))


async def compare(options, lab):
    from ray import serve

    broker = await lab.broker()
    await broker.until(recovering=False)
    await asyncio.to_thread(serve.start, proxy_location="Disabled")
    rows = [COLUMNS, ["---"] * len(COLUMNS)]
    for name, router in routers(broker.address).items():
        deployment = serve.deployment(
            Sleeper,
            num_replicas=options.replicas,
            max_ongoing_requests=SLOTS,
            ray_actor_options={"num_cpus": 0},
            graceful_shutdown_wait_loop_s=0.1,
            logging_config={"enable_access_log": False},
            **router,
        )
        await asyncio.to_thread(serve.run, deployment.bind(), name=name, route_prefix=None)
        process = psutil.Process(broker.process.pid) if name == "capq" else queue_actor() if router else None
        rows.append((name, *await measure(name, options, process)))
        await asyncio.to_thread(serve.delete, name)
    logging.getLogger("capq").setLevel(logging.ERROR)  # the routers outlive the broker
    return rows


async def run(options):
    async with audited_lab() as lab:
        for row in await compare(options, lab):
            print(f"| {' | '.join(row)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--replicas", type=int, default=8)
    parser.add_argument("--routers", type=int, default=4, help="handles that the users are spread over")
    parser.add_argument("--mean-s", type=float, default=0.2, help="the mean service time")
    parser.add_argument("--seconds", type=float, default=20, help="measured for each router")
    options = parser.parse_args()
    with local_cluster():
        asyncio.run(run(options))


if __name__ == "__main__":
    main()
