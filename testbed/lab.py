"""Starts what a test needs, checks that nothing is left open when it ends, and stops everything."""

import asyncio
import dataclasses
import itertools
import signal

import yaml

from testbed.broker import Broker
from testbed.client import Client
from testbed.process import Process
from testbed.prompts import chat
from testbed.relay import Relay
from testbed.replica import Fleet, Replica
from testbed.sockets import ReservedPort
from testbed.waiting import eventually

# A new broker grants nothing for `timeout` plus `margin`. Any less, and load looks like a partition.
QUICK_SESSIONS = {"broker.session.beat": 0.25, "broker.session.timeout": 2, "broker.session.margin": 0.25}


@dataclasses.dataclass
class Frontend:
    process: Process
    url: str


@dataclasses.dataclass
class Stack:
    """A broker, its frontends and its replicas."""

    lab: "Lab"
    broker: Broker
    frontends: list[Frontend]
    fleet: Fleet

    @property
    def frontend(self):
        (frontend,) = self.frontends
        return frontend

    @property
    def replica(self):
        (replica,) = self.fleet
        return replica

    def client(self, protocol="h1"):
        return self.lab.client(self.frontend.url, protocol)

    async def open_stream(self, client, body=None, **options):
        """Starts a streamed chat at held replicas, up to its first content. Returns both its ends."""
        answer = await client.send(body or chat(stream=True), **options)
        call = await self.fleet.next_call()
        await answer.until_body_has(call.stream_to_first_content())
        return answer, call

    def clients(self, protocol="h1"):
        """Makes a client for each frontend."""
        return [self.lab.client(frontend.url, protocol) for frontend in self.frontends]

    async def until_serving(self, *servers):
        """Waits until each frontend lists the servers as up."""
        for client in self.clients():
            for server in servers:
                await client.until_body_has("/health", f"{server.url} UP")


class Lab:
    def __init__(self, directory):
        self.directory = directory
        self.config_file = directory / "capq.yaml"
        self.fleet = Fleet()
        self._brokers = []
        self._processes = []
        self._clients = []
        self._relays = []
        self._ports = []
        self._numbers = itertools.count(1)

    async def replica(self, **options):
        replica = await Replica(**options).start()
        self.fleet.append(replica)
        return replica

    async def replicas(self, count, **options):
        return Fleet([await self.replica(**options) for _ in range(count)])

    async def relay(self, target):
        self._relays.append(await Relay(target).start())
        return self._relays[-1]

    def client(self, url, protocol="h1"):
        self._clients.append(Client(url, protocol))
        return self._clients[-1]

    def port(self):
        self._ports.append(ReservedPort())
        return self._ports[-1]

    def configure(self, **config):
        """Writes the configuration file. A `Replica` may stand for its URL."""
        self.config_file.write_text(yaml.safe_dump(_plain(config)))

    def spawn(self, *arguments, settings=None, env=None):
        """Starts `capq ARGUMENTS`, with a `--set` for each of `settings`."""
        sets = [part for key, value in (settings or {}).items() for part in ("--set", f"{key}={value}")]
        stem = self.directory / f"{next(self._numbers)}-{arguments[0]}"
        own_state = {"XDG_STATE_HOME": f"{stem}-state"}
        self._processes.append(Process([*arguments, *sets], stem, own_state | (env or {})))
        return self._processes[-1]

    async def run(self, *arguments):
        """Runs a command that must succeed, and returns its output."""
        process = self.spawn(*arguments)
        assert await process.exit_code() == 0, process.log
        return process.output

    async def serve(self, *arguments, settings=None, env=None):
        """Starts `capq serve`, and returns its `Broker` and `Frontend` once they listen."""
        ports = ("--port", 0, "--broker-port", 0, "--admin-port", 0)
        process = self.spawn("serve", *arguments, *ports, settings=settings, env=env)
        return await self.broker_in(process, settings), Frontend(process, await process.announced("Frontend"))

    async def broker(self, *arguments, port=None, settings=None, env=None):
        """Starts `capq broker` on a port that stays reserved, so that it can be restarted there."""
        ports = ("--port", (port or self.port()).number, "--admin-port", 0)
        settings = QUICK_SESSIONS | (settings or {})
        return await self.broker_in(
            self.spawn("broker", *arguments, *ports, settings=settings, env=env), settings
        )

    async def frontend(self, broker_address, *arguments, settings=None, env=None):
        process = self.spawn(
            "frontend", "--broker", broker_address, "--port", 0, *arguments, settings=settings, env=env
        )
        return Frontend(process, await process.announced("Frontend"))

    async def restart(self, broker, how=signal.SIGTERM):
        """Ends a `capq broker` if it still runs, and starts it again with the same arguments."""
        broker.process.signal(how)
        await broker.process.exit_code()
        state = {"XDG_STATE_HOME": broker.process.env["XDG_STATE_HOME"]}
        broker.process = self.spawn(*broker.process.arguments, env=state)
        await broker.process.announced("Broker")

    async def stack(
        self, replicas=1, *, capacity=None, pools=None, link="embedded", frontends=1, settings=None, env=None
    ):
        """Starts capq, and returns once it would grant on every replica.

        `replicas` is a count or a list; `pools` replaces it with that part of a configuration file.
        `link` is `embedded` for `capq serve`, or `remote` for `capq broker` and `capq frontend`.
        """
        if pools:
            self.configure(pools=pools)
            fleet, arguments = Fleet(self.fleet), ["--config", self.config_file]
        else:
            fleet = await self.replicas(replicas) if isinstance(replicas, int) else Fleet(replicas)
            arguments = fleet.urls
        arguments += ["--capacity", capacity] if capacity else []
        frontends = 0 if link == "embedded" else frontends
        return await self.stack_before(fleet, *arguments, frontends=frontends, settings=settings, env=env)

    async def stack_before(self, fleet, *arguments, frontends=0, settings=None, env=None):
        """Starts `capq serve`, or a broker and that many frontends, and waits until the fleet is served."""
        if not frontends:
            broker, *started = await self.serve(*arguments, settings=settings, env=env)
        else:
            port = self.port()
            broker, *started = await asyncio.gather(
                self.broker(*arguments, port=port, settings=settings, env=env),
                *(self.frontend(port.address, settings=settings, env=env) for _ in range(frontends)),
            )
        stack = Stack(self, broker, started, fleet)
        await self.until_ready(stack)
        return stack

    async def stack_with_relay(self, replicas=1, *, capacity, settings=None):
        """A remote stack whose frontend reaches the broker through a `Relay`. Returns both."""
        fleet, port = await self.replicas(replicas), self.port()
        relay = await self.relay(port.address)
        broker, frontend = await asyncio.gather(
            self.broker(*fleet.urls, "--capacity", capacity, port=port, settings=settings),
            self.frontend(relay.address, settings=settings),
        )
        stack = Stack(self, broker, [frontend], fleet)
        await self.until_ready(stack)
        return stack, relay

    async def until_ready(self, stack):
        for replica in stack.fleet:
            await stack.broker.until_state(replica, "UP")
        await stack.broker.until(recovering=False)
        for client in stack.clients():
            await client.until_status("/-/healthz", 200)
        await stack.until_serving(*stack.fleet)

    async def audit(self):
        """The last check of every test: the brokers' counts and the replicas' own agree, at zero."""
        await eventually(self._outstanding, equals={})
        assert [error for replica in self.fleet for error in replica.errors] == []
        assert [process for process in self._processes if "Traceback" in process.log] == []

    async def tidy(self):
        """Readies the stacks for the next test, and prints their logs for the report of a failed one."""
        for client in self._clients:
            await client.close()
        self._clients.clear()
        for replica in self.fleet:
            for call in list(replica.open):
                call.die()
            replica.reset()
        for process in self._processes:
            if log := process.unread_log():
                print(f"{process!r}\n{log[-8000:]}")

    async def close(self):
        for process in self._processes:
            process.kill()
        await self.tidy()
        for each in (*self._relays, *self.fleet):
            await each.close()
        for port in self._ports:
            port.close()

    async def broker_in(self, process, settings=None):
        """Waits for a process to announce its broker, and includes that broker in the audit."""
        token = (settings or {}).get("broker.token")
        self._brokers.append(Broker(process, await process.announced("Broker"), token))
        return self._brokers[-1]

    async def _outstanding(self):
        counts = {f"open on {replica.url}": len(replica.open) for replica in self.fleet}
        for broker in self._brokers:
            for pool in (await broker.status()).pools if broker.process.running else ():
                counts[f"waiting in {pool.name} at {broker.address}"] = pool.waiting + pool.batch_waiting
                counts[f"in flight in {pool.name} at {broker.address}"] = (
                    pool.in_flight + pool.batch_in_flight
                )
                counts |= {
                    f"slots for {each.url} at {broker.address}": each.in_flight + each.batch_in_flight
                    for each in pool.replicas
                }
        return {name: count for name, count in counts.items() if count}


def _plain(value):
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.url if isinstance(value, Replica) else value
