"""A real `capq broker` with real gRPC sessions, through everything that makes it do much at once.

Replicas are sockets that answer probes. A process of its own beats every 10 ms and times each answer,
so a delay is the broker's loop and not this one's.
"""

import asyncio
import contextlib
import gc
import multiprocessing
import signal
import time

import grpc
import httpx
import psutil
import uvloop

from benchmarks.broker_scale.core import LARGE
from benchmarks.broker_scale.engines import serve_engines
from benchmarks.resilience.rig import DEFAULT_TIMERS, TIMERS, audited_lab
from benchmarks.size import sized
from capq.broker.wakeups import keep_up_with_grpc
from capq.net.brokers import SERVICE
from capq.protocol import codec
from capq.protocol.messages import Ack, Beat, Grant, Hello, Refusal, Shares, SharesHeld
from capq.protocol.outbox import Outbox
from testbed.broker import CLIENT_OPTIONS
from testbed.traffic import CAPACITY, POOL, Traffic

SLOWDOWN = 6  # of the engines, for a load that the broker can carry
OVERLOAD_SLOWDOWN = 0.1
REPLACED = sized(100, 1)  # replicas, by the reload
SETTINGS = DEFAULT_TIMERS | {"broker.index_memory": "16MiB"}  # so that it evicts from the start
PACE = sized(1, 0.01)  # of the phases that last a fixed time
IDLE_S = 20 * PACE  # Each replica has its facts read twice in this time.
WATCH_BEAT_S, PATIENCE_S = 0.01, 60


class Frontend:
    def __init__(self, number, traffic):
        self.number, self.traffic = number, traffic
        self.generation = self.acks = self.refusals = self.expiries = 0
        self.outbox = self.task = None

    def connect(self, address):
        self.generation += 1
        self.acks, self.outbox = 0, Outbox(codec.to_broker)
        self.outbox.put([self.traffic.hello(self.number, self.generation)])
        self.task = asyncio.create_task(self._run(address))

    async def _run(self, address):
        """Runs a session until it is cancelled, and starts another if the broker expires it."""
        async with grpc.aio.insecure_channel(address, CLIENT_OPTIONS) as channel:
            call = channel.stream_stream(f"/{SERVICE}/Session")()
            helpers = [asyncio.create_task(job) for job in (self.outbox.drain_into(call.write), self._beat())]
            try:
                async for data in call:
                    messages, self.outbox.gap_s = codec.decode_with_gap(data)
                    for message in messages:
                        self._receive(message)
            finally:
                for task in helpers:
                    task.cancel()
                await asyncio.gather(*helpers, return_exceptions=True)
        if not asyncio.current_task().cancelling():
            self.expiries += 1
            self.connect(address)

    async def _beat(self):
        while True:
            await asyncio.sleep(TIMERS.beat)
            self.outbox.put([self.traffic.beat(self.number)])

    def _receive(self, message):
        if type(message) is Grant:
            self.traffic.granted(self.number, message, time.monotonic())
        elif type(message) is Shares:
            self.outbox.put([SharesHeld(message.version)])
        elif type(message) is Ack:
            self.acks += 1
        elif type(message) is Refusal:
            self.refusals += 1


def watch(address, pid, pipe):
    """Answers each message on the pipe with the worst beat since the last: in delay, and in broker CPU."""

    async def beat():
        clock = (~pid << 3) | 2  # Linux's clock of another process's CPU
        async with grpc.aio.insecure_channel(address, CLIENT_OPTIONS) as channel:
            call = channel.stream_stream(f"/{SERVICE}/Session")()
            await call.write(*codec.to_broker.encode([Hello("watcher")]))
            worst_s = worst_cpu_s = number = 0
            while True:
                number += 1
                start, cpu_start = time.monotonic(), time.clock_gettime(clock)
                await call.write(*codec.to_broker.encode([Beat(number)]))
                while not any(
                    type(message) is Ack and message.beat == number
                    for message in codec.to_frontend.decode(await call.read())
                ):
                    pass
                worst_s = max(worst_s, time.monotonic() - start)
                worst_cpu_s = max(worst_cpu_s, time.clock_gettime(clock) - cpu_start)
                if pipe.poll():
                    pipe.recv()
                    pipe.send((worst_s, worst_cpu_s))
                    worst_s = worst_cpu_s = 0
                await asyncio.sleep(WATCH_BEAT_S)

    with contextlib.suppress(EOFError, grpc.aio.AioRpcError):  # the trial is over
        uvloop.run(beat())


class Trial:
    def __init__(self, lab, urls):
        self.lab, self.urls, self.traffic = lab, urls, Traffic(LARGE, SLOWDOWN)
        self.frontends = [Frontend(number, self.traffic) for number in range(LARGE.frontends)]
        self.broker = self.pipe = None

    def configure(self, urls):
        pool = {"replicas": urls, "capacity": CAPACITY, "max_waiting": LARGE.open_requests}
        self.lab.configure(pools={POOL: pool | {"timeouts": {"queue": 600}}})

    @contextlib.asynccontextmanager
    async def phase(self, name):
        process = psutil.Process(self.broker.process.pid)
        start, cpu_s, grants = time.monotonic(), sum(process.cpu_times()[:2]), self.traffic.grants
        yield
        took_s, cpu_s = time.monotonic() - start, sum(process.cpu_times()[:2]) - cpu_s
        worst_s, worst_cpu_s = await self.worst_beat()
        print(
            f"  {name:38} {took_s:6.1f} {cpu_s:6.2f} {self.traffic.grants - grants:7,}",
            f"{worst_s * 1e3:8.0f} {worst_cpu_s * 1e3:8.0f} {process.memory_info().rss >> 20:6}",
            flush=True,
        )

    async def idle_cores(self):
        process = psutil.Process(self.broker.process.pid)
        await until(lambda: self.broker.process.log.count(" is up") >= LARGE.replicas)
        cpu_s = sum(process.cpu_times()[:2])
        await asyncio.sleep(IDLE_S)
        return (sum(process.cpu_times()[:2]) - cpu_s) / IDLE_S

    async def worst_beat(self):
        self.pipe.send(None)
        return await asyncio.to_thread(self.pipe.recv)

    async def connect_all(self):
        for frontend in self.frontends:
            frontend.connect(self.broker.address)
        await until(lambda: all(frontend.acks for frontend in self.frontends))

    async def disconnect_all(self):
        for frontend in self.frontends:
            frontend.task.cancel()
        await asyncio.wait([frontend.task for frontend in self.frontends])

    async def answer(self):
        while True:
            await asyncio.sleep(0.001)
            for frontend, message in self.traffic.due(time.monotonic()):
                self.frontends[frontend].outbox.put([message])

    async def inspect(self):
        url = await self.broker.process.announced("Metrics")
        async with httpx.AsyncClient(trust_env=False, timeout=PATIENCE_S) as client:
            for _ in range(3):
                await self.broker.status()
                await self.broker.call("ListWaiters")
                await self.broker.call("ListLeases")
                (await client.get(url)).raise_for_status()

    async def run(self):
        traffic = self.traffic
        for _ in range(LARGE.open_requests):
            traffic.ask()
        self.configure(self.urls[: LARGE.replicas])
        self.broker = await self.lab.broker("--config", self.lab.config_file, settings=SETTINGS)
        print(f"Watching {LARGE.replicas:,} idle replicas takes {await self.idle_cores():.0%} of a core")
        self.pipe = spawn(watch, self.broker.address, self.broker.process.pid)
        await self.worst_beat()

        print(f"{'A real broker':40} {'s':>6} {'CPU s':>6} {'grants':>7}  worst beat, ms    MiB")
        print(f"{'':62} {'delay':>8} {'CPU':>8}")
        answering = asyncio.create_task(self.answer())
        async with self.phase("start, to a full fleet"):
            await self.connect_all()
            await until(lambda: traffic.grants >= LARGE.replicas * CAPACITY)
        async with self.phase("steady traffic, probes and eviction"):
            await asyncio.sleep(10 * PACE)
        async with self.phase("status, listings and metrics"):
            await self.inspect()
        async with self.phase(f"a reload replaces {REPLACED} replicas"):
            self.configure(self.urls[REPLACED:])
            self.broker.process.signal(signal.SIGHUP)
            await until(lambda: f"{self.urls[-1]} is up" in self.broker.process.log)
            await asyncio.sleep(PACE)
        answering.cancel()
        async with self.phase("all frontends reconnect"):
            start = time.monotonic()
            await self.disconnect_all()
            await self.connect_all()
            back_s = time.monotonic() - start
            await asyncio.sleep(2 * PACE)  # while shares are dealt
        answering = asyncio.create_task(self.answer())
        traffic.slowdown = OVERLOAD_SLOWDOWN
        async with self.phase("the engines speed up"):
            await asyncio.sleep(20 * PACE)
        async with self.phase("more work than it can grant"):
            await asyncio.sleep(10 * PACE)
        answering.cancel()
        async with self.phase("all frontends die"):
            await self.disconnect_all()
            await asyncio.sleep((TIMERS.timeout + TIMERS.margin + 1) * PACE)
        self.pipe.close()
        print(f"  Live sessions that the broker expired: {sum(each.expiries for each in self.frontends)}")
        print(f"  The last frontend that reconnected had its answer after {back_s:.1f} s")
        assert not any(frontend.refusals for frontend in self.frontends)


async def until(condition):
    async with asyncio.timeout(PATIENCE_S):
        while not condition():
            await asyncio.sleep(0.05)


def spawn(function, *arguments):
    """Runs a function in a process that ends with this one. Returns our end of the pipe that it gets."""
    ours, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("spawn")
    context.Process(target=function, args=(*arguments, theirs), daemon=True).start()
    return ours


async def run():
    keep_up_with_grpc(asyncio.get_running_loop())
    async with audited_lab() as lab:
        await Trial(lab, spawn(serve_engines, LARGE.replicas + REPLACED).recv()).run()


def main():
    gc.disable()  # or our own pauses would send the broker bursts
    uvloop.run(run())
