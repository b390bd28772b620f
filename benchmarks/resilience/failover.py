"""Two elected brokers, etcd, three frontends and four replicas under load, each in a network namespace.

Needs root. Fails if a request fails, the promise is broken, two brokers grant at once, or the exact cap is
not back in time.
"""

import argparse
import asyncio
import contextlib
import itertools
import signal
import sys
import time
from dataclasses import dataclass

import grpc

from benchmarks.resilience.hosts import Network
from benchmarks.resilience.rig import audited_lab
from benchmarks.size import IS_SMALL, sized
from testbed.broker import Broker
from testbed.election import until_one_leads
from testbed.lab import Frontend, Stack
from testbed.load import Load, until_in_touch
from testbed.outside.etcd import Etcd
from testbed.replica import Replica
from testbed.waiting import eventually

FRONTENDS, REPLICAS, CAPACITY = 3, 4, 6
SHARE = CAPACITY // FRONTENDS
USERS = 12  # at each frontend: half as many again as there are slots
TAKES_S = 0.25
OUTAGE_S = sized(6, 0.2)  # longer than every timer
EXACT_WITHIN_S = 10
SAMPLE_S = 0.05
TOKEN = "benchmark"


@dataclass
class Sample:
    """One broker's count of grants, at some time between `asked_at` and `answered_at`."""

    asked_at: float
    answered_at: float
    grants: int


class Site:
    def __init__(self, lab, network, etcd, etcd_host):
        self.lab, self.network, self.etcd, self.etcd_host = lab, network, etcd, etcd_host
        self.brokers = {}  # with their hosts
        self.frontend_hosts = [network.add_host() for _ in range(FRONTENDS)]
        self.samples = {}  # by process

    async def start(self):
        for host in (self.network.add_host() for _ in range(REPLICAS)):
            with host.entered():
                self.lab.fleet.append(await Replica(host=host.address, bind=host.address).start())
        hosts = [self.network.add_host() for _ in range(2)]
        addresses = ",".join(host.address for host in hosts)
        started = await asyncio.gather(
            *(self._start_frontend(host, addresses) for host in self.frontend_hosts),
            *map(self.start_broker, hosts),
        )
        self.stack = Stack(self.lab, None, started[:FRONTENDS], self.lab.fleet)
        await self.until_exact(list(self.brokers))

    async def start_broker(self, host):
        election = "--elect", f"etcd://{self.etcd.address}/capq"
        process = self._spawn(host, "broker", *self.lab.fleet.urls, "--capacity", CAPACITY, *election)
        self.brokers[Broker(process, await process.announced("Broker"), TOKEN)] = host

    async def until_exact(self, candidates):
        """Waits until one of these brokers grants, and every frontend takes its slots from it."""
        await (await until_one_leads(candidates)).until(sessions=FRONTENDS, recovering=False)
        await until_in_touch(self.stack)

    async def sample_grants(self):
        async def sample(broker):
            asked_at = time.monotonic()
            with contextlib.suppress(grpc.RpcError):
                grants = (await broker.counts())["grants"]
                self.samples.setdefault(broker.process, []).append(Sample(asked_at, time.monotonic(), grants))

        while True:
            await asyncio.gather(*map(sample, self.brokers), asyncio.sleep(SAMPLE_S))

    def grant_gaps_s(self):
        """For each change of the granting broker, the least time for which neither granted."""
        spells = sorted(
            (earlier.asked_at, later.answered_at, process.pid)
            for process, samples in self.samples.items()
            for earlier, later in itertools.pairwise(samples)
            if later.grants > earlier.grants
        )
        return [
            start - end for (_, end, one), (start, _, other) in itertools.pairwise(spells) if one != other
        ]

    async def _start_frontend(self, host, brokers):
        process = self._spawn(host, "frontend", "--broker", brokers)
        return Frontend(process, await process.announced("Frontend"))

    def _spawn(self, host, *arguments):
        with host.entered():
            return self.lab.spawn(*arguments, "--host", host.address, env={"CAPQ_TOKEN": TOKEN})


# Each fault returns the seconds until the cap was exact again: from the fault, or else from its repair.


async def until_taken_over(site, standby):
    began_at = time.monotonic()
    await site.until_exact([standby])
    return time.monotonic() - began_at


async def end_leader(site, leader, standby, how):
    host = site.brokers.pop(leader)
    leader.process.signal(how)
    return await until_taken_over(site, standby), host


async def stop_the_leader(site, leader, standby):
    took_s, host = await end_leader(site, leader, standby, signal.SIGTERM)
    await site.start_broker(host)
    return took_s


async def kill_the_leader(site, leader, standby):
    took_s, host = await end_leader(site, leader, standby, signal.SIGKILL)
    await site.start_broker(host)
    return took_s


async def lose_the_host_of_the_leader(site, leader, standby):
    with site.brokers[leader].cut_from(site.etcd_host, *site.frontend_hosts):
        took_s, host = await end_leader(site, leader, standby, signal.SIGKILL)
    await site.start_broker(host)
    return took_s


async def cut_the_leader_from_etcd(site, leader, standby):
    with site.brokers[leader].cut_from(site.etcd_host):
        return await until_taken_over(site, standby)


async def cut_a_frontend_from_the_brokers(site, leader, standby):
    with site.frontend_hosts[0].cut_from(*site.brokers.values()):
        await asyncio.sleep(OUTAGE_S)
    return await until_taken_over(site, leader)


async def stop_etcd(site, leader, standby):
    def start_etcd():
        with site.etcd_host.entered():
            site.etcd.start()

    site.etcd.stop()
    await asyncio.sleep(OUTAGE_S)
    began_at = time.monotonic()
    await asyncio.to_thread(start_etcd)
    await site.until_exact([leader, standby])
    return time.monotonic() - began_at


# With the most that the promise lets be open on a replica: a frontend that is out of touch may add the
# larger of its share and what it ran.
FAULTS = {
    stop_the_leader: 2 * CAPACITY,
    kill_the_leader: 2 * CAPACITY,
    lose_the_host_of_the_leader: 2 * CAPACITY,
    cut_the_leader_from_etcd: 2 * CAPACITY,
    cut_a_frontend_from_the_brokers: CAPACITY + SHARE,  # what it ran has ended before it expires
    stop_etcd: 2 * CAPACITY,
}


async def run_fault(site, load, fault):
    """Causes a fault, prints its row, and returns whether all was well."""
    leader = await until_one_leads(list(site.brokers))
    (standby,) = set(site.brokers) - {leader}
    await eventually(lambda: "Standing by" in standby.process.log)
    began_at, failed_before = time.monotonic(), len(load.failures)
    exact_s = await fault(site, leader, standby)
    during, pause_s = max(site.lab.fleet.peaks), load.longest_pause_s(began_at)
    after = max(await load.peaks_from_now(at_least=CAPACITY))
    failed = len(load.failures) - failed_before
    name = fault.__name__.replace("_", " ")
    print(f"{name:32}{failed:7}{pause_s:13.2f} s{during:11}{after:7}{exact_s:14.2f} s", flush=True)
    return not failed and during <= FAULTS[fault] and after == CAPACITY and exact_s <= EXACT_WITHIN_S


async def main(network):
    async with audited_lab() as lab:
        etcd_host = network.add_host()
        with contextlib.ExitStack() as stack:
            with etcd_host.entered():
                etcd = stack.enter_context(Etcd(lab.directory, host=etcd_host.address))
            site = Site(lab, network, etcd, etcd_host)
            await site.start()
            sampling = asyncio.create_task(site.sample_grants())
            print(f"{FRONTENDS} frontends, {REPLICAS} x {CAPACITY} slots, {FRONTENDS * USERS} users")
            print(f"{'failed':>39}{'longest pause':>15}{'most open':>11}{'after':>7}{'exact cap in':>16}")
            async with Load(site.stack, USERS, TAKES_S) as load:
                await load.until_turned_over()
                faults = sized(FAULTS, [stop_the_leader, cut_a_frontend_from_the_brokers])
                results = [await run_fault(site, load, fault) for fault in faults]
            sampling.cancel()
            for broker in site.brokers:
                await broker.until(in_flight=0, waiting=0)
        gaps_s = site.grant_gaps_s()
        print(f"{len(lab.fleet.arrivals)} requests; between two brokers' grants at least {min(gaps_s):.2f} s")
        assert IS_SMALL or (all(results) and min(gaps_s) > 0), "a promise was broken"


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the namespaces go
    with Network() as network, network.hub.entered():
        asyncio.run(main(network))
