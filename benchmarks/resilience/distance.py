"""What a round trip between frontend and broker costs: in each request's latency, and in idle slots."""

import asyncio
import contextlib
import multiprocessing
import queue
import random
import signal
import socket
import statistics
import threading
import time

import grpc

from benchmarks.resilience.rig import DEFAULT_TIMERS, audited_lab
from benchmarks.size import sized
from capq.net.brokers import HEALTH_CHECK
from testbed.broker import CLIENT_OPTIONS
from testbed.lab import Stack
from testbed.load import Load, until_in_touch
from testbed.sockets import LOOPBACK

ROUND_TRIPS_MS = sized((0, 1, 20), (1,))
REPLICAS, CAPACITY = 4, 4
LONE_REQUESTS = sized(200, 5)
MEASURED_S = sized({0.1: 6, 1.0: 12}, {0.1: 0.2})  # by the mean length of a request


def delay(source, sink, delay_s):
    """Copies bytes with a delay. It uses threads, since a loop's timers are no finer than a millisecond."""
    in_transit = queue.SimpleQueue()

    def read():
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                in_transit.put((time.monotonic() + delay_s, data))
        in_transit.put(None)

    def write():
        with contextlib.suppress(OSError):
            for due, data in iter(in_transit.get, None):
                time.sleep(max(0, due - time.monotonic()))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for job in (read, write):
        threading.Thread(target=job, daemon=True).start()


def relay(listener, port, delay_s):
    while True:
        near, far = listener.accept()[0], socket.create_connection((LOOPBACK, port))
        delay(near, far, delay_s)
        delay(far, near, delay_s)


@contextlib.contextmanager
def at_a_distance(address, round_trip_ms):
    """Yields the address of a relay process that delays bytes, since not every kernel has netem."""
    if not round_trip_ms:
        yield address
        return
    with socket.create_server((LOOPBACK, 0)) as listener:
        arguments = listener, int(address.rpartition(":")[2]), round_trip_ms / 2000
        process = multiprocessing.get_context("spawn").Process(target=relay, args=arguments, daemon=True)
        process.start()
        try:
            yield f"{LOOPBACK}:{listener.getsockname()[1]}"
        finally:
            process.kill()


def call_ms(address):
    """The median time of an empty call, which shows what the relay really adds."""
    with grpc.insecure_channel(address, CLIENT_OPTIONS) as channel:
        check, times = channel.unary_unary(HEALTH_CHECK), []
        for _ in range(50):
            began_at = time.monotonic()
            check(b"", timeout=30, wait_for_ready=True)
            times.append(time.monotonic() - began_at)
    return 1000 * statistics.median(times)


async def lone_latency_ms(stack):
    """The median and the 99th percentile, one request at a time, of replicas that answer at once."""
    stack.fleet.follow(lambda call: call.answer())
    client, times = stack.client(), []
    connection = await client.connect()
    for _ in range(LONE_REQUESTS):
        await asyncio.sleep(0.005)  # a busy session batches its writes
        began_at = time.monotonic()
        assert (await client.post(over=connection)).status == 200
        times.append(1000 * (time.monotonic() - began_at))
    return statistics.median(times), statistics.quantiles(times, n=100)[98]


async def slot_use(stack, mean_s):
    """Measures the share of slots that are busy, with a queue that is never empty."""
    served, slots = [], REPLICAS * CAPACITY

    async def work(call):
        began_at = time.monotonic()
        await asyncio.sleep(mean_s * random.uniform(0.5, 1.5))
        served.append((began_at, time.monotonic()))
        call.answer()

    async with Load(stack, users=2 * slots) as load:
        stack.fleet.follow(work)
        await asyncio.sleep(max(0.5, mean_s))
        start = time.monotonic()
        await asyncio.sleep(MEASURED_S[mean_s])
        end = time.monotonic()
    assert load.failures == []
    return sum(max(0, min(to, end) - max(since, start)) for since, to in served) / (slots * (end - start))


async def main():
    async with audited_lab() as lab:
        fleet = await lab.replicas(REPLICAS)
        broker = await lab.broker(*fleet.urls, "--capacity", CAPACITY, settings=DEFAULT_TIMERS)
        uses = "".join(f"{f'slots busy, {mean_s:g} s':>19}" for mean_s in MEASURED_S)
        print(f"{'round trip':>10}{'empty call':>12}{'median':>11}{'added':>11}{'p99':>11}{uses}")
        medians_ms = []
        for round_trip_ms in ROUND_TRIPS_MS:
            with at_a_distance(broker.address, round_trip_ms) as address:
                stack = Stack(lab, broker, [await lab.frontend(address)], fleet)
                await until_in_touch(stack)
                empty_ms = await asyncio.to_thread(call_ms, address)
                median_ms, worst_ms = await lone_latency_ms(stack)
                medians_ms.append(median_ms)
                uses = "".join([f"{await slot_use(stack, mean_s):19.1%}" for mean_s in MEASURED_S])
                times = "".join(
                    f"{ms:8.2f} ms" for ms in (empty_ms, median_ms, median_ms - medians_ms[0], worst_ms)
                )
                print(f"{round_trip_ms:7} ms {times}{uses}", flush=True)
                stack.frontend.process.signal(signal.SIGTERM)
                await stack.frontend.process.exit_code()


if __name__ == "__main__":
    asyncio.run(main())
