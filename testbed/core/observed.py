"""A broker core that is observed, on a clock that the test moves."""

import socket
from contextlib import asynccontextmanager

from capq.broker.observe.admin_http import admin_server
from capq.broker.observe.methods import InspectionMethods
from capq.broker.observe.observer import SAMPLE_S, Observer
from capq.config.broker import BrokerConfig
from capq.protocol.messages import FirstToken
from capq.v1 import broker_pb2 as pb
from testbed.core.tenant_stage import TenantStage


class Observed(TenantStage):
    def __init__(self, capacities=None, tenants=None, **settings):
        super().__init__(tenants or {}, capacities, **settings)
        self.observer = Observer(self.core, lambda: self.now)
        self.methods = InspectionMethods(self.observer)

    async def call(self, method, **fields):
        return await getattr(self.methods, method)(getattr(pb, f"{method}Request")(**fields))

    def pass_time(self, seconds):
        for _ in range(round(seconds / SAMPLE_S)):
            self.wait(SAMPLE_S)
            self.observer.sample(self.observer.fleet())

    def answer(self, count, *, first_token_s=0.1, cached_tokens=0, **fields):
        """Serves that many prompts of 100 tokens, one after another."""
        for _ in range(count):
            lease = self.ask("", streaming=True, **fields)
            self.wait(first_token_s)
            self.peer.says(FirstToken(lease, first_token_s))
            self.end(lease, prompt_tokens=100, cached_tokens=cached_tokens)

    def pool(self):
        (pool,) = self.observer.status().pools
        return pool

    @asynccontextmanager
    async def admin_port(self, **settings):
        """Yields its URL. It listens on loopback, whatever `admin_host` says."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            async with admin_server(self.observer, BrokerConfig(**settings), listener):
                yield url
