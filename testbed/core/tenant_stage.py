"""A broker core with tenants, one session, and a clock that the test moves."""

import itertools

from capq.broker.observe.observer import Observer
from capq.config.tenants import TenantConfig
from capq.protocol.enums import Outcome
from capq.protocol.messages import PRIORITIES, Grant, Refusal, Release
from testbed.core.stage import A, BrokerStage


class TenantStage(BrokerStage):
    def __init__(self, tenants, capacities=None, **settings):
        super().__init__(capacities or {A: 1}, **settings)
        self.set_tenants(tenants)
        self.peer = self.hello("worker")
        self.granted = []
        self.running = []
        self.refused = {}
        self.tenant_of = {}
        self._leases = itertools.count(1)

    def set_tenants(self, tenants):
        self.core.configure_tenants({name: TenantConfig(**each) for name, each in tenants.items()}, self.now)

    def ask(self, tenant, priority="normal", *, prompt_tokens=0, **fields):
        lease = next(self._leases)
        self.tenant_of[lease] = tenant
        fields |= {"tenant": tenant, "priority": PRIORITIES[priority], "prompt_bytes": 4 * prompt_tokens}
        self.peer.asks(lease, **fields)
        self.listen()
        return lease

    def ask_many(self, count, *arguments, **fields):
        return [self.ask(*arguments, **fields) for _ in range(count)]

    def admitted(self, count, tenant, **fields):
        """How many of that many requests are not refused."""
        return sum(lease not in self.refused for lease in self.ask_many(count, tenant, **fields))

    def end(self, lease, outcome=Outcome.SERVED, **usage):
        if lease in self.running:
            self.running.remove(lease)
        self.peer.says(Release(lease, outcome, **usage))
        self.listen()

    def cancel(self, lease):
        self.end(lease, Outcome.UNSPECIFIED)

    def serve(self, count, **usage):
        """Ends the oldest running request that many times. Returns the leases that start meanwhile."""
        earlier = len(self.granted)
        for _ in range(count):
            self.end(self.running[0], **usage)
        return self.granted[earlier:]

    def turns(self, count, **usage):
        """Like `serve`, but returns the tenants."""
        return [self.tenant_of[lease] for lease in self.serve(count, **usage)]

    def status(self, tenant):
        status = Observer(self.core, lambda: self.now).status()
        return next(each for each in status.tenants if each.name == tenant)

    def wait(self, seconds):
        super().wait(seconds)
        self.listen()

    def listen(self):
        outbox = self.peer.inbox
        granted = [message.lease for message in outbox if isinstance(message, Grant)]
        self.granted += granted
        self.running += granted
        self.refused |= {message.lease: message for message in outbox if isinstance(message, Refusal)}
        outbox.clear()
