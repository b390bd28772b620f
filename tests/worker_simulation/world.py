"""One run: a real worker and a real broker core, with the clients and the replicas of a scenario."""

import asyncio
import contextlib
import logging
from random import Random

from msgspec.structs import asdict

from capq.broker.core import Broker, Link, Probe, StoreContents, unstored_lines
from capq.config.broker import BrokerConfig
from capq.config.frontend import FrontendConfig
from capq.config.models import ModelConfig
from capq.config.pools import PoolConfig
from capq.config.prices import PriceConfig
from capq.config.tenants import TenantConfig
from capq.engines.engine import EngineFacts
from capq.frontend.telemetry.access_log import AccessLog
from capq.frontend.worker import Stop, Worker
from capq.protocol.enums import RefusalReason
from capq.protocol.messages import Acquire, Grant, Preemption, ProviderLimits, Refusal, Release, UsageReport
from testbed.author import LLAMA_CPP, SGLANG
from tests.worker_simulation import checker
from tests.worker_simulation.clients import Client
from tests.worker_simulation.loop import START_S, VirtualLoop, repeatable
from tests.worker_simulation.replicas import MAX_TRIES, Replica
from tests.worker_simulation.scenario import ALIAS, MODEL, UNKNOWN
from tests.worker_simulation.targets import scenario_of

WARM_UP_S = 0.01
NOTICE_S = 0.1  # From a death, or from a frontend's complaint, to the failed probe.
SETTLE_S = 0.3
IDLE_CONNECTIONS_S = 4.5
PATIENCE_S = 200.0  # capq waits two minutes for a replica to answer its own question.
AMPLE = 1_000_000
TIMEOUTS = {"queue": 12, "connect": 1, "first_byte": 2, "gap": 1}
HEALTH = {"rise": 1, "fall": 1, "eject_after": 1000, "slow_start": 0}


class World:
    def __init__(self, seed, scenario=None):
        self.seed, self.scenario, self.dice = seed, scenario or scenario_of(seed), Random(seed)
        self.loop = VirtualLoop()
        self.replicas = self.loop.hosts
        self.replicas |= {plan.name: Replica(self, plan) for plan in self.scenario.replicas}
        self.clients = [Client(self, plan) for plan in self.scenario.requests]
        self.rooms = {}  # SGLang's prompts that wait for their decode replicas.
        self.troubles = []  # Exceptions that the loop saw, or that were logged.
        self.has_idled = seed % 8 == 0  # It waits for pooled connections to age, which takes long.
        self.stored, self.log = [], _Log()  # Lines of usage, and the access log.
        self._notes = []
        self._owners = {}  # The client of each lease.
        self._joined = [plan for plan in self.scenario.replicas if not plan.joins_at]
        self._link, self._deliver, self._timer = Link(), None, None

    def run(self):
        """Raises Violation. Else it gives the checker's verdict on each request."""
        self.loop.set_exception_handler(lambda _, context: self._trouble(context.get("exception") or context))
        with repeatable(self.loop, self.seed), self._watching_logs(), contextlib.closing(self.loop):
            leftovers = self.loop.run_until_complete(self._play())
        return checker.check(self, leftovers)

    def note(self, who, what):
        self._notes.append((self.loop.now - START_S, who, what))

    def trace(self):
        return "\n".join(f"{at:8.4f} {who}: {what}" for at, who, what in self._notes)

    async def _play(self):
        loop, scenario = self.loop, self.scenario
        self._start_broker()
        limits = {"waiting_bodies_size": scenario.body_memory} if scenario.body_memory else {}
        self.worker, stop = Worker(FrontendConfig(limits=limits), self._carry_session, None), Stop()
        self.worker.services.telemetry.log = self.log
        serving = loop.create_task(self.worker.serve(["a socket"], stop))
        await asyncio.sleep(WARM_UP_S)
        for replica in self.replicas.values():
            if replica.plan.joins_at:
                loop.call_later(replica.plan.joins_at, self._join, replica.plan)
            if replica.plan.dies_at == 0:
                self.kill(replica, notice_s=0)
            elif replica.plan.dies_at:
                loop.call_later(replica.plan.dies_at, self.kill, replica)
        for client in self.clients:
            loop.call_later(WARM_UP_S + client.plan.starts_at, client.start)
        await asyncio.wait([client.done for client in self.clients], timeout=PATIENCE_S)
        await asyncio.sleep(IDLE_CONNECTIONS_S if self.has_idled else SETTLE_S)
        self.budgets = self.core._book.budgets
        self.fleet = self.core.views.fleet(loop.now)
        self.buckets = {name: self._spent(each) for name, each in self.core._tenants.accounts.items()}
        leftovers = checker.leftovers(self)
        await self._await_confirmation()
        leftovers["unconfirmed usage"] = not self.worker.driver.session.usage.is_empty
        self._timer.cancel()
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if not serving.cancelled():
            self._trouble(serving.exception())
        return leftovers

    async def _await_confirmation(self):
        """Else the spool would write the usage, in a thread."""
        for _ in range(10):
            if not self.worker.driver.session.usage.is_empty:
                await asyncio.sleep(0.1)

    def _spent(self, account):
        """Gives what a tenant's two buckets lack, and for how many minutes they have refilled."""
        now, buckets = self.loop.now, (account.rates.requests, account.rates.tokens)
        return *(each.size - each.level(now) if each else 0 for each in buckets), (now - START_S) / 60

    # What happens to the fleet.

    def kill(self, replica, notice_s=NOTICE_S):
        replica.die()
        if not (replica.plan.is_noticed_late or replica.plan.is_provider):
            self.loop.call_later(notice_s, self._probe, replica.plan.url)

    def drain(self, replica):
        self.note(replica.plan.name, "is drained, with --move")
        replica.is_drained = True
        self.core.configure(self._pools(), self.loop.now)
        self.core.evacuate(replica.plan.url)
        self._flush()

    def _join(self, plan):
        self.note(plan.name, "joins")
        self._joined.append(plan)
        self.core.configure(self._pools(), self.loop.now)
        self._describe(plan)
        self._flush()

    # The broker's shell.

    def _start_broker(self):
        self.core = Broker(
            "broker", BrokerConfig(), self._pools(), self.loop.now, recover=False, has_store=True
        )
        self.core.store_read(StoreContents([], {}, []), self.loop.now)
        if priced := self.scenario.priced:
            self.core.configure_prices({priced: PriceConfig(input=1e6, output=1e6)})
        tenants = {plan.name: _tenant_settings(plan) for plan in self.scenario.tenants}
        self.core.configure_tenants(tenants, self.loop.now)
        if model := self.scenario.model:
            self.core.configure_models({model.name: ModelConfig(targets=list(map(asdict, model.targets)))})
        for plan in self._joined:
            self._describe(plan)
        self._flush()

    def _pools(self):
        return {pool.name: self._pool_settings(pool) for pool in self.scenario.pools}

    def _pool_settings(self, pool):
        own = [plan for plan in self._joined if plan.pool == pool.name]
        replicas = [
            {
                "url": plan.url + "/v1" * plan.is_provider,
                "capacity": plan.capacity,
                "role": "both" if plan.build.engine == SGLANG else plan.role,  # SGLang tells its own.
                "drained": self.replicas[plan.name].is_drained,
            }
            for plan in own
            if not plan.is_fallback
        ]
        model = self.scenario.model_of(pool.name)
        return PoolConfig(
            replicas=replicas,
            fallback=next((plan.url for plan in own if plan.is_fallback), None),
            aliases={ALIAS: MODEL} if model == MODEL else {},
            provider=pool.is_provider,
            api_key=pool.key,
            models=[model] if pool.is_provider else [],
            when_down="wait" if pool.waits else "refuse",
            resume=pool.resumes,
            stream_keep_alive=0.2 if pool.keeps_alive else None,
            retries=len(self.replicas),
            timeouts=TIMEOUTS,
            health=HEALTH,
        )

    def _describe(self, plan):
        if plan.is_provider:
            return
        build, engine = plan.build, "" if plan.engine == UNKNOWN else plan.engine
        role = plan.role if build.engine == SGLANG and plan.role != "both" else ""
        # Only where replicas share a name does one that nobody lists reach them, though their models differ.
        names = [build.model, "everyones-alias"] if build.engine == LLAMA_CPP else [build.model]
        facts = EngineFacts(engine, models=dict.fromkeys(names, "{}"), lists_models=True, role=role)
        self.core.described(plan.url, facts, self.loop.now)
        self.core.probed(plan.url, Probe.PASSED, "", self.loop.now)

    def _probe(self, url):
        replica = next(each for each in self.replicas.values() if each.plan.url == url)
        if replica.plan.is_provider:
            self._trouble(f"the broker would probe the provider {url}")
        self.core.probed(url, Probe.FAILED if replica.is_dead else Probe.PASSED, "", self.loop.now)
        self._flush()

    async def _carry_session(self, opened):
        self._deliver = opened(self._receive)
        await asyncio.Event().wait()

    def _receive(self, messages):
        self._note_messages("worker", messages)
        for acquire in (each for each in messages if type(each) is Acquire and each.request_id.isdigit()):
            client = next(each for each in self.clients if each.plan.number == int(acquire.request_id))
            client.acquires.append((acquire, self.loop.now))
            self._owners[acquire.lease] = client
            if len(client.acquires) > MAX_TRIES:
                return
        self.core.receive(self._link, messages, self.loop.now)
        self._flush()

    def _tick(self):
        self._timer = None
        self.core.tick(self.loop.now)
        self._flush()

    def _flush(self):
        ready = self.core.flush(self.loop.now)
        if messages := ready.messages.get(self._link):
            self._note_messages("broker", messages)
            self._credit_to_clients(messages)
            self.loop.call_soon(self._deliver, messages)
        if ready.write:
            self.stored += unstored_lines(ready.write.reports, {})
            self.core.stored(self.loop.now)
        for url in ready.to_probe:
            self.loop.call_later(NOTICE_S, self._probe, url)
        wake_at = max(ready.wake_at, self.loop.now + 0.001)
        if not self._timer or wake_at < self._timer.when():
            if self._timer:
                self._timer.cancel()
            self._timer = self.loop.call_at(wake_at, self._tick)

    def _credit_to_clients(self, messages):
        for each in messages:
            if type(each) is Refusal and (client := self._owners.get(each.lease)) and client.grants:
                client.was_refused_last = client.grants[-1][0].lease in client.preemptions
            if type(each) is Grant and each.lease in self._owners:
                self._owners[each.lease].was_refused_last = False
                self._owners[each.lease].grants.append((each, self.loop.now))
            elif type(each) is Preemption and each.lease in self._owners:
                self._owners[each.lease].preemptions.append(each.lease)
            elif type(each) is Refusal and each.reason is RefusalReason.OVERFLOW:
                self._owners[each.lease].has_overflowed = True
            elif type(each) is Refusal and "its budget" in each.message and each.lease in self._owners:
                self._owners[each.lease].refusals_for_budget.append(each.reason)

    def _note_messages(self, who, messages):
        for message in messages:
            if type(message) in (Acquire, Grant, Preemption, ProviderLimits, Refusal, Release, UsageReport):
                self.note(who, _Shown(message))

    # Exceptions.

    def _trouble(self, trouble):
        self.note("trouble", repr(trouble))
        self.troubles.append(trouble)

    @contextlib.contextmanager
    def _watching_logs(self):
        handler = logging.Handler()
        handler.emit = lambda record: record.exc_info and self._trouble(record.exc_info[1])
        logging.getLogger("capq").addHandler(handler)
        try:
            yield
        finally:
            logging.getLogger("capq").removeHandler(handler)


class _Log(AccessLog):
    def __init__(self):
        self.lines = []

    def add(self, summary):
        self.lines.append(summary)

    async def close(self):
        pass


class _Shown:
    """Puts a message into words only if the trace is printed."""

    def __init__(self, message):
        self._message = message

    def __str__(self):
        message = self._message
        names = (name for name in message.__struct_fields__ if not name.startswith("block_"))
        fields = (f"{name}={value!r}" for name in names if (value := getattr(message, name)))
        return f"{type(message).__name__}({', '.join(fields)})"


def _tenant_settings(plan):
    rates = {"requests_per_minute": 1, "request_burst": plan.burst or AMPLE}
    rates |= {"tokens_per_minute": 1, "token_burst": AMPLE}
    rates["budget"] = plan.budget and dict([plan.budget])
    return TenantConfig(keys=[plan.key], pools=plan.pools, models=plan.models, cache_salt=plan.salt, **rates)
