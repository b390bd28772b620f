"""How long answers pause, and slots are away, when a process is killed or stopped under load."""

import argparse
import asyncio
import signal
import time

from benchmarks.resilience.rig import DEFAULT_TIMERS, audited_lab
from benchmarks.size import IS_SMALL, sized
from testbed.client import statuses
from testbed.load import Load, until_in_touch

OUTAGE_S = sized(5, 0.1)
TAKES_S = 0.1
USERS = 8  # at each frontend


async def kill_and_restart(stack):
    stack.broker.process.kill()
    await asyncio.sleep(OUTAGE_S)
    await stack.lab.restart(stack.broker)


async def stop_and_continue(stack):
    stack.broker.process.signal(signal.SIGSTOP)
    await asyncio.sleep(OUTAGE_S)
    stack.broker.process.signal(signal.SIGCONT)


async def lose_broker(outage, rounds, *, frontends, replicas, capacity):
    name = outage.__name__.replace("_", " ")
    print(f"{name} the broker: {frontends} frontends, {replicas} x {capacity} slots")
    async with audited_lab() as lab:
        stack = await lab.stack(
            replicas, capacity=capacity, link="remote", frontends=frontends, settings=DEFAULT_TIMERS
        )
        async with Load(stack, USERS, TAKES_S) as load:
            await load.until_turned_over()
            for _ in range(rounds):
                began_at = time.monotonic()
                await outage(stack)
                await until_in_touch(stack)
                await load.until_turned_over()
                during, pause_s = stack.fleet.peaks, load.longest_pause_s(began_at)
                after = await load.peaks_from_now(at_least=capacity)
                print(
                    f"  {len(load.failures)} failed; longest pause {pause_s:.2f} s;"
                    f" most open on each replica: {during} during, {after} after",
                    flush=True,
                )


async def lose_frontend(how, rounds):
    print(f"{how.name} to a frontend that holds all 4 slots, while another waits for them")
    async with audited_lab() as lab:
        stack = await lab.stack(capacity=4, link="remote", settings=DEFAULT_TIMERS)
        for _ in range(rounds):
            victim = await lab.frontend(stack.broker.address)
            stack.replica.hold()
            await lab.client(victim.url).send_many(4)
            await stack.replica.until_open(4)
            waiting = await stack.client().send_many(4)
            await stack.broker.until(waiting=4)
            arrivals, began_at = len(stack.replica.arrivals), time.monotonic()
            victim.process.signal(how)
            while len(stack.replica.arrivals) < arrivals + 4:
                await asyncio.sleep(0.005)
            print(f"  its slots were in use again after {time.monotonic() - began_at:.2f} s", flush=True)
            victim.process.kill()
            stack.replica.release()
            assert await statuses(waiting) == [200] * 4


async def main(rounds):
    if not IS_SMALL:
        await lose_broker(kill_and_restart, rounds, frontends=2, replicas=2, capacity=4)
        await lose_broker(kill_and_restart, rounds, frontends=4, replicas=1, capacity=2)
    await lose_broker(stop_and_continue, rounds, frontends=2, replicas=2, capacity=4)
    for how in sized((signal.SIGKILL, signal.SIGSTOP), (signal.SIGKILL,)):
        await lose_frontend(how, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    asyncio.run(main(parser.parse_args().rounds))
