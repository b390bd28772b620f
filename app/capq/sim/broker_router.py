"""capq's real broker as a router. It is told only what a frontend and the probes would tell it."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Sequence

from capq.config.pools import PoolConfig, ReplicaConfig, Timeouts
from capq.config.quantities import MAX_COUNT
from capq.engines.engine import EngineFacts, EngineLoad
from capq.protocol.acquires import BYTES_PER_TOKEN, Prompt, build_acquire
from capq.protocol.enums import Outcome, RefusalReason
from capq.protocol.messages import (
    BATCH_PRIORITY,
    MAX_BLOCKS,
    Acquire,
    FirstToken,
    PoolRoute,
    Preemption,
    Refusal,
    Release,
    TenantInfo,
)
from capq.sim.core_driver import CoreDriver
from capq.sim.engine import EngineModel
from capq.sim.hardware import Hardware, Reports
from capq.sim.replay import Router
from capq.sim.score import SimulatedRequest

POOL = MODEL = "simulated"
READ_EVERY_S = 1.0
FINEST_STEP_TOKENS = 128  # Frontends hash a long text in no smaller steps.


class BrokerRouter(Router):
    """Drives the broker's core. Its queue drops nothing, so all routers are scored on the same requests.

    With `max_wait_s`, the provider is each request's next target.
    """

    def __init__(
        self, fleet: Sequence[Hardware], prefillers: int = 0, patience_s: float = 0.0, max_wait_s: float = 0.0
    ) -> None:
        super().__init__(fleet)
        self._max_wait_s = max_wait_s
        self._patience_s = patience_s  # What each request declares. None ever leaves.
        self._numbers = {f"http://replica-{number}": number for number in range(len(fleet))}
        roles = ["prefill"] * prefillers + ["decode" if prefillers else "both"] * (len(fleet) - prefillers)
        replicas = tuple(map(self._replica, self._numbers, fleet, roles))
        pool = PoolConfig(replicas=replicas, max_waiting=MAX_COUNT, timeouts=Timeouts(queue=1e15))
        self.driver = CoreDriver({POOL: pool})
        for url, hardware in zip(self._numbers, fleet, strict=True):
            self.driver.bring_up(url, self._facts(url, hardware))
        self._link, self._read_at = self.driver.connect(POOL), READ_EVERY_S
        self._block_tokens, self._splits = fleet[0].block_tokens, prefillers > 0
        self._waiting: dict[int, SimulatedRequest] = {}
        self._preemptible: dict[int, SimulatedRequest] = {}

    def arrived(self, request: SimulatedRequest, now: float) -> None:
        prompt, tenant = _prompt(request, self._block_tokens), TenantInfo(name=request.turn.tenant)
        acquire = build_acquire(PoolRoute(POOL), tenant, self._model_of(request), "", prompt)
        acquire.lease = 2 * request.number  # The next number names the lease of its prefill.
        acquire.patience_s = self._patience_s
        acquire.max_wait_s, acquire.has_next_target = self._max_wait_s, self._max_wait_s > 0
        acquire.priority, acquire.waited_s = request.turn.priority, now - request.sent_at
        if acquire.priority == BATCH_PRIORITY and not (acquire.streaming or self._splits):
            acquire.is_preemptible, self._preemptible[acquire.lease] = True, request
        acquire.splits, self._waiting[acquire.lease] = self._splits, request
        self._send(acquire, now)

    def prefilled(self, request: SimulatedRequest, now: float) -> None:
        self._send(FirstToken(lease := 2 * request.number + 1, now - request.granted_at), now)
        self._release(request, lease, request.prefiller, 1, now)

    def first_token(self, request: SimulatedRequest, now: float) -> None:
        self._send(FirstToken(2 * request.number, now - request.granted_at), now)

    def done(self, request: SimulatedRequest, now: float) -> None:
        self._preemptible.pop(2 * request.number, None)
        self._release(request, 2 * request.number, request.replica, request.turn.output, now)

    def stopped(self, request: SimulatedRequest, now: float) -> None:
        self._send(Release(2 * request.number, continues=True), now)
        self.arrived(request, now)

    def wake(self, now: float) -> None:
        self._move_to(now)
        self.driver.tick([self._link])
        self._place()

    def _release(self, request: SimulatedRequest, lease: int, replica: int, output: int, now: float) -> None:
        cached = request.cached if self.engines[replica].hardware.reports is Reports.USAGE else 0
        self._send(Release(lease, Outcome.SERVED, request.turn.prompt, cached, output), now)

    def _send(self, message: Acquire | FirstToken | Release, now: float) -> None:
        self._move_to(now)
        self.driver.send(self._link, message)
        self._place()

    def _move_to(self, now: float) -> None:
        """Reads the metrics that are due. That waits for the next event, so an idle fleet costs nothing."""
        self.driver.now = now
        if now >= self._read_at:
            self._read_at = now + READ_EVERY_S
            for url in self._to_read():
                self.driver.core.load_read(url, _load(self.engines[self._numbers[url]]), now)

    def _model_of(self, request: SimulatedRequest) -> str:
        return MODEL

    def _to_read(self) -> Iterable[str]:
        return self._numbers

    def _place(self) -> None:
        for message in self.driver.inboxes[self._link]:
            if type(message) is Refusal and message.reason is RefusalReason.OVERFLOW:
                self.spilled.append(self._waiting.pop(message.lease))
            elif type(message) is Preemption:
                self.preempted.append(self._preemptible[message.lease])
        for grant in self.driver.take_grants(self._link):
            request = self._waiting.pop(grant.lease)
            request.replica, request.granted_at = self._numbers[grant.replica], self.driver.now
            request.prefiller = self._numbers.get(grant.prefill_replica, -1)
            self.placed.append(request)
        self.wake_at = self.driver.wake_at if self._waiting else math.inf

    def _replica(self, url: str, hardware: Hardware, role: str) -> ReplicaConfig:
        capacity = min(hardware.max_seqs, MAX_COUNT) if hardware.reports is Reports.USAGE else None
        return ReplicaConfig.model_validate({"url": url, "capacity": capacity, "role": role})

    def _facts(self, url: str, hardware: Hardware) -> EngineFacts:
        return EngineFacts(engine="vllm", kv_tokens=hardware.kv_tokens)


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


def _prompt(request: SimulatedRequest, block_tokens: int) -> Prompt:
    """Describes a prompt by the trace's block ids. A partial last block matches nothing."""
    turn, step = request.turn, math.ceil(FINEST_STEP_TOKENS / block_tokens)
    hashes = turn.blocks[step - 1 :: step][: MAX_BLOCKS - 1]
    block_bytes = step * block_tokens * BYTES_PER_TOKEN
    ends = [*range(block_bytes, block_bytes * len(hashes) + 1, block_bytes), turn.prompt * BYTES_PER_TOKEN]
    return Prompt(
        block_hashes=struct.pack(f"<{len(ends)}q", *hashes, request.number),
        block_ends=struct.pack(f"<{len(ends)}I", *ends),
        size=ends[-1],
        generates=True,
        streaming=turn.streaming,
        conversation=turn.session,
    )
