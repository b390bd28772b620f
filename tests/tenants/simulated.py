"""Tenants' users, sent through the real broker core to engine models in virtual time."""

import itertools
import random
from collections import Counter

from msgspec.structs import replace

from capq.config.tenants import TenantConfig
from capq.protocol.messages import END_BYTES, Acquire
from capq.sim.broker_router import BrokerRouter
from capq.sim.replay import Replay
from capq.sim.workload import BLOCK_TOKENS, Turn, chain

RAMP_S = 10.0  # over which users join


class Simulation(BrokerRouter):
    def __init__(self, fleet, **weights):
        self.now = 0.0
        self.tenant_of = {}
        self.granted_at = {}
        self._fleet = fleet
        self._owners = {}  # by the id of each turn that is yet to be sent
        self._arriving = ""
        self._random = random.Random(0)
        self._prompts = itertools.count(1)
        super().__init__(fleet)
        self.broker.configure_tenants({name: TenantConfig(weight=w) for name, w in weights.items()}, 0.0)

    def run(self, **users):
        """Takes each tenant's users, and returns each tenant's requests."""
        workload = [self._owned(turns, tenant) for tenant, each in users.items() for turns in each]
        requests = Replay(self, self._fleet).run(workload)
        return {tenant: [each for each in requests if self.tenant_of[each] == tenant] for tenant in users}

    def users(self, count, *, prompt, output, until_s, pause_s=0.0, turns=1):
        """Each starts one conversation after another. Sizes and pauses are means."""
        return [self._user(RAMP_S * n / count, prompt, output, until_s, pause_s, turns) for n in range(count)]

    def work(self, requests, from_s, until_s):
        """By the engines' own account."""
        work = Counter()
        for tenant, own in requests.items():
            for request in own:
                if from_s <= request.done_at < until_s:
                    work[tenant] += request.turn.prompt - request.cached + 2 * request.turn.output
        return work

    def arrived(self, request, now):
        self.tenant_of[request] = self._arriving = self._owners.pop(id(request.turn))
        super().arrived(request, now)

    def _send(self, message, now):
        self.now = now
        if isinstance(message, Acquire):
            size = int.from_bytes(message.block_ends[-END_BYTES:], "little")
            # Without max_tokens, the broker has to guess the answer's length.
            message = replace(message, tenant=self._arriving, prompt_bytes=size, generates=True, max_tokens=0)
        super()._send(message, now)

    def _flush(self, now):
        super()._flush(now)
        for request in self.placed:
            self.granted_at.setdefault(request, now)

    def _owned(self, turns, tenant):
        for turn in turns:
            self._owners[id(turn)] = tenant
            yield turn

    def _user(self, delay_s, prompt, output, until_s, pause_s, turns):
        def about(mean):
            return mean * self._random.uniform(0.5, 1.5)

        while True:
            size, name = 0, next(self._prompts)
            for _ in range(turns):
                if self.now >= until_s:
                    return
                size += int(about(prompt))
                yield Turn(delay_s, chain(range(size // BLOCK_TOKENS), name), size, int(about(output)))
                delay_s = about(pause_s)
