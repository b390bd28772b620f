"""A long run with cancels, replica restarts, reloads and broker restarts, which must leak nothing.

The replicas run the toy model of testbed/author/, so a stream that one's death cuts is resumed, and each
client can check its whole text. The broker is killed only in the first half, so that its last life is long
enough to show a leak.
"""

import argparse
import asyncio
import itertools
import math
import signal
import sys
import time
from collections import Counter
from random import Random

import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.resilience.rig import DEFAULT_TIMERS, audited_lab
from benchmarks.size import IS_SMALL, sized
from testbed.author import CHAT, VLLM, Author, Wish, read_answer, request_for
from testbed.author.requests import GREEDY, SAMPLED, SEEDED
from testbed.client import Client
from testbed.posing import posing_as
from testbed.prompts import prose
from testbed.replica import MODEL

USERS = sized(16, 2)
MAX_CAPACITY = 6
STREAM_S = 0.2
# The first two can be continued. A seed or a penalty needs a replay.
KINDS = ({"sampling": GREEDY}, {"sampling": SAMPLED}, {"sampling": SEEDED}, {"is_penalized": True})
WRONG = "got a wrong answer"
RECOVERY_S = 6  # A new broker is exact again after its recovery window.
MAX_GROWTH = 0.05  # of memory, over the last quarter of the run
MAX_MORE_DESCRIPTORS = 2 * USERS  # a connection to each side for every user


class Soak:
    def __init__(self, minutes):
        self.counts = Counter()
        self.samples = []
        self.most_open = Counter()  # By whether a broker had just been killed.
        self._recovered_at = 0.0
        self._seconds = 60 * minutes
        self._random = Random(0)
        self._author = Author(VLLM, model=MODEL)
        self._requests = [
            request_for(CHAT, Wish(prose(2000), MODEL, wants_usage=True, **kind)) for kind in KINDS * 50
        ]

    async def run(self, lab):
        self._lab = lab
        for _ in range(3):
            await posing_as(lab, VLLM)
        lab.fleet.follow(self._stream_slowly)
        pools = self._pools(capacity=4)
        self._stack = await lab.stack(pools=pools, link="remote", frontends=2, settings=DEFAULT_TIMERS)
        self._started_at = time.monotonic()
        await asyncio.gather(
            *(self._use(protocol) for protocol in ("h1", "h2") * (USERS // 2)),
            self._every(sized(1 / 40, 1 / 2), self._restart_replica),
            self._every(sized(1 / 50, 1 / 4), self._reload),
            self._every(sized(1 / 12, 1 / 3), self._restart_broker, until=0.5),
            self._every(1 / 20, self._sample, until=1.01),
        )
        for frontend in self._stack.frontends:
            client = lab.client(frontend.url)
            for gauge in ("requests_in_flight", "requests_waiting", "body_bytes"):
                await client.until_body_has("/metrics", f"{gauge} 0.0\n")
            self._count_resumes((await client.get("/metrics")).text)

    def _pools(self, capacity):
        return {"chat": {"capacity": capacity, "replicas": list(self._lab.fleet)}}

    async def _stream_slowly(self, call):
        is_recovering = time.monotonic() < self._recovered_at
        self.most_open[is_recovering] = max(self.most_open[is_recovering], call.replica.peak)
        call.replica.peak = 0
        reply = self._author.reply(call.method, call.path, bytes(call.body))
        if not reply.is_stream:
            call.reply(reply.status, reply.document)
            return
        self.counts["continued prompts at replicas"] += "continue_final_message" in call.json
        call.begin()
        for frame in (frames := reply.frames()):
            await asyncio.sleep(STREAM_S / len(frames))
            call.write(frame)
        call.end()

    async def _use(self, protocol):
        random = self._random
        while time.monotonic() < self._started_at + self._seconds:
            client = Client(random.choice(self._stack.frontends).url, protocol)
            answer = await client.send(request := random.choice(self._requests))
            if gives_up := random.random() < 0.2:
                await asyncio.sleep(random.random() * 0.2)
            if gives_up and not (answer.finished or answer.cut):
                answer.leave(random.choice(("fin", "rst", "h2-reset" if protocol == "h2" else "fin")))
                self.counts["cancelled"] += 1
            else:
                self.counts[self._verdict(request, await answer.until_over())] += 1
            await client.close()
            await asyncio.sleep(random.random() * 0.2)

    def _verdict(self, request, answer):
        """An answer is right if one run of the model could have written it, and would count it so."""
        if answer.status != 200:
            return f"got status {answer.status}"
        heard = read_answer(CHAT, bytes(answer.body), is_stream=True)
        if heard.error:
            return "got an error event"
        runs = self._author.runs_like(self._author.start(CHAT, request), "", heard.text, [])
        is_right = (heard.finish, heard.usage) in [(run.finish, run.usage) for run in runs]
        return "got their whole text" if answer.finished and heard.is_whole and is_right else WRONG

    def _count_resumes(self, page):
        for sample in (each for family in text_string_to_metric_families(page) for each in family.samples):
            if sample.name == "capq_resumes_total":
                self.counts["resumed"] += int(sample.value)
            elif sample.name == "capq_streams_not_resumed_total":
                self.counts[f"not resumed: {sample.labels['reason']}"] += int(sample.value)

    async def _every(self, part_of_run, action, until=0.99):
        for number in itertools.takewhile(lambda n: n * part_of_run < until, itertools.count(1)):
            await asyncio.sleep(self._started_at + number * part_of_run * self._seconds - time.monotonic())
            await action()

    async def _restart_replica(self):
        replica = self._random.choice(self._lab.fleet)
        self.counts["open on a replica as it died"] += len(replica.open)
        await replica.stop()
        await asyncio.sleep(self._random.random() * self._seconds / 200)
        replica.reset()
        replica.script = self._stream_slowly
        await replica.start()
        self.counts["replica restarts"] += 1

    async def _reload(self):
        self._lab.configure(pools=self._pools(capacity=self._random.randint(2, MAX_CAPACITY)))
        for process in self._processes().values():
            if process.output:  # one that is still starting has no handler yet
                process.signal(signal.SIGHUP)
        self.counts["reloads"] += 1

    async def _restart_broker(self):
        self._recovered_at = math.inf
        await self._lab.restart(self._stack.broker, signal.SIGKILL)
        self._recovered_at = time.monotonic() + RECOVERY_S
        self.counts["broker restarts"] += 1

    def _processes(self):
        frontends = {f"frontend {n}": each.process for n, each in enumerate(self._stack.frontends, start=1)}
        return {"broker": self._stack.broker.process, **frontends}

    async def _sample(self):
        sample = {
            name: (process.memory / (1 << 20), psutil.Process(process.pid).num_fds())
            for name, process in self._processes().items()
            if process.running
        }
        self.samples.append(sample)
        cells = [f"{name}: {mib:5.1f} MiB, {fds:3} fds" for name, (mib, fds) in sample.items()]
        print(f"{(time.monotonic() - self._started_at) / 60:5.1f} min", *cells, sep="   ", flush=True)

    def leaks(self):
        before, after = self.samples[len(self.samples) * 3 // 4 - 1], self.samples[-1]
        return [
            name
            for name, (mib, fds) in after.items()
            if mib > before[name][0] * (1 + MAX_GROWTH) or fds > before[name][1] + MAX_MORE_DESCRIPTORS
        ]


async def main(minutes):
    soak = Soak(minutes)
    async with audited_lab() as lab:
        await soak.run(lab)
    print(*(f"{count:7} {name}" for name, count in soak.counts.most_common()), sep="\n")
    steady, recovering = soak.most_open[False], soak.most_open[True]
    print(f"All counts are at zero. A replica had at most {steady} open, of at most {MAX_CAPACITY}.")
    print(f"Within {RECOVERY_S} s of a broker's restart it had at most {recovering}.")
    if steady > MAX_CAPACITY:
        return "The cap was broken."
    if soak.counts[WRONG]:
        return "An answer was wrong, or stopped short without an error."
    if IS_SMALL:
        return None
    if not soak.counts["resumed"]:
        return "No stream was resumed."
    return f"Still growing: {', '.join(soak.leaks())}" if soak.leaks() else None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    sys.exit(asyncio.run(main(parser.parse_args().minutes)))
