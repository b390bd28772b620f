"""Tenants' users, sent through the real broker core to engine models in virtual time."""

import itertools
import random
from collections import Counter
from dataclasses import replace

from capq.config.tenants import TenantConfig
from capq.sim.broker_router import BrokerRouter
from capq.sim.replay import Replay
from capq.sim.workload import BLOCK_TOKENS, Turn, chain

RAMP_S = 10.0  # over which users join


class Simulation(BrokerRouter):
    def __init__(self, fleet, **weights):
        self._fleet = fleet
        self._random = random.Random(0)
        self._prompts = itertools.count(1)
        super().__init__(fleet)
        self.driver.core.configure_tenants({name: TenantConfig(weight=w) for name, w in weights.items()}, 0.0)

    def run(self, **users):
        """Takes each tenant's users, and returns each tenant's requests."""
        workload = [_sent_by(turns, tenant) for tenant, each in users.items() for turns in each]
        requests = Replay(self, self._fleet).run(workload)
        return {tenant: [each for each in requests if each.turn.tenant == tenant] for tenant in users}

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

    def _user(self, delay_s, prompt, output, until_s, pause_s, turns):
        def about(mean):
            return mean * self._random.uniform(0.5, 1.5)

        while True:
            size, name = 0, next(self._prompts)
            for _ in range(turns):
                if self.driver.now >= until_s:
                    return
                size += int(about(prompt))
                yield Turn(delay_s, chain(range(size // BLOCK_TOKENS), name), size, int(about(output)))
                delay_s = about(pause_s)


def _sent_by(turns, tenant):
    return (replace(turn, tenant=tenant) for turn in turns)
