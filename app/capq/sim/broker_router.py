"""capq's real broker as a router. It is told only what a frontend and the probes would tell it."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

from capq.broker.core import Broker, Link, Probe
from capq.config.broker import BrokerConfig
from capq.config.pools import PoolConfig, ReplicaConfig, Timeouts
from capq.config.values import MAX_COUNT
from capq.engines.engine import EngineFacts, EngineLoad
from capq.protocol.acquires import BYTES_PER_TOKEN
from capq.protocol.messages import (
    HASH_VERSION,
    MAX_BLOCKS,
    Acquire,
    Beat,
    FirstToken,
    FrontendMessage,
    Grant,
    Hello,
    Outcome,
    Release,
)
from capq.sim.engine import EngineModel
from capq.sim.hardware import Hardware, Reports
from capq.sim.replay import Router
from capq.sim.score import SimulatedRequest

POOL = "simulated"
READ_EVERY_S = 1.0
FINEST_STEP_TOKENS = 128  # Frontends hash a long text in no smaller steps.


class BrokerRouter(Router):
    """Drives the broker's core. Its queue refuses nothing, so all routers are scored on the same requests."""

    def __init__(self, fleet: Sequence[Hardware]) -> None:
        super().__init__(fleet)
        self._numbers = {f"http://replica-{number}": number for number in range(len(fleet))}
        replicas = [_replica(url, fleet[number]) for url, number in self._numbers.items()]
        pool = PoolConfig(replicas=tuple(replicas), max_waiting=MAX_COUNT, timeouts=Timeouts(queue=1e15))
        self.broker = Broker(POOL, BrokerConfig(), {POOL: pool}, 0.0, recover=False)
        for url, number in self._numbers.items():
            self.broker.described(url, EngineFacts(engine="vllm", kv_tokens=fleet[number].kv_tokens), 0.0)
            self.broker.probed(url, Probe.PASSED, "", 0.0)
        self._block_tokens = fleet[0].block_tokens
        self._link = Link()
        self._read_at = 0.0
        self._waiting: dict[int, SimulatedRequest] = {}
        self._granted_at: dict[SimulatedRequest, float] = {}
        self._send(Hello(session=POOL, hash_version=HASH_VERSION), 0.0)

    def arrived(self, request: SimulatedRequest, now: float) -> None:
        self._waiting[request.number] = request
        self._send(_acquire(request, self._block_tokens), now)

    def first_token(self, request: SimulatedRequest, now: float) -> None:
        self._send(FirstToken(request.number, now - self._granted_at[request]), now)

    def done(self, request: SimulatedRequest, now: float) -> None:
        del self._granted_at[request]
        turn, reports = request.turn, self.engines[request.replica].hardware.reports
        cached = request.cached if reports is Reports.USAGE else 0
        self._send(Release(request.number, Outcome.SERVED, turn.prompt, cached, turn.output), now)

    def wake(self, now: float) -> None:
        self._read_engines(now)
        self.broker.receive(self._link, [Beat()], now)
        self.broker.tick(now)
        self._flush(now)

    def _send(self, message: FrontendMessage, now: float) -> None:
        self._read_engines(now)
        self.broker.receive(self._link, [message], now)
        self._flush(now)

    def _read_engines(self, now: float) -> None:
        """Reads the metrics that are due. That waits for the next event, so an idle fleet costs nothing."""
        if now >= self._read_at:
            self._read_at = now + READ_EVERY_S
            for url, engine in zip(self._numbers, self.engines, strict=False):
                self.broker.load_read(url, _load(engine), now)

    def _flush(self, now: float) -> None:
        ready = self.broker.flush(now)
        for grant in ready.messages.get(self._link, ()):
            if type(grant) is Grant:
                self._granted(self._waiting.pop(grant.lease), grant, now)
        self.wake_at = max(now, ready.wake_at) if self._waiting else math.inf

    def _granted(self, request: SimulatedRequest, grant: Grant, now: float) -> None:
        request.replica, self._granted_at[request] = self._numbers[grant.replica], now
        self.placed.append(request)


def _replica(url: str, hardware: Hardware) -> ReplicaConfig:
    if hardware.reports is Reports.USAGE:
        return ReplicaConfig(url=url, capacity=min(hardware.max_seqs, MAX_COUNT))
    return ReplicaConfig(url=url)


def _load(engine: EngineModel) -> EngineLoad:
    counters, hardware = engine.counters, engine.hardware
    return EngineLoad(
        source="/metrics",
        running=(len(engine.running),),
        waiting=(len(engine.waiting),),
        kv_use=1 - engine.free_tokens / hardware.kv_tokens,
        preemptions=counters.preemptions,
        prompt_tokens=None if hardware.reports is Reports.NOTHING else counters.prompt_tokens,
        cached_tokens=counters.cached_tokens,
        offloaded_tokens=counters.offloaded_tokens,
    )


def _acquire(request: SimulatedRequest, block_tokens: int) -> Acquire:
    """Builds an Acquire from the trace's block ids. A partial last block matches nothing."""
    turn, step = request.turn, math.ceil(FINEST_STEP_TOKENS / block_tokens)
    hashes = turn.blocks[step - 1 :: step][: MAX_BLOCKS - 1]
    block_bytes = step * block_tokens * BYTES_PER_TOKEN
    ends = [*range(block_bytes, block_bytes * len(hashes) + 1, block_bytes), turn.prompt * BYTES_PER_TOKEN]
    return Acquire(
        lease=request.number,
        pool=POOL,
        block_hashes=struct.pack(f"<{len(ends)}q", *hashes, request.number),
        block_ends=struct.pack(f"<{len(ends)}I", *ends),
        max_tokens=turn.output,
        conversation=turn.session,
    )
