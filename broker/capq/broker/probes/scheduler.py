"""Runs one task for each replica, which probes it and reads its facts. A replica's probes never overlap."""

from __future__ import annotations

import asyncio
import logging
import math
import random
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from time import monotonic

import aiohttp
import anyio
from anyio.abc import TaskGroup

from capq.broker.core import Broker, Probe, ReplicaView
from capq.broker.pacer import Pacer
from capq.broker.probes.grpc_probe import probe_grpc
from capq.broker.probes.http_probe import describe, probe_http, revive
from capq.broker.probes.loads import LoadReader
from capq.broker.probes.requests import new_http_session
from capq.engines import PLAIN_SERVICE, engine_named
from capq.net.descriptors import is_local_shortage

MIN_PAUSE_S = 0.1
UNTIL_FIRST_UP_S = 0.5
START_GAP_S = 0.002  # Between the first probes of replicas, so that a large fleet does not stall the loop.
STARTS_AT_ONCE = 8
WAKING_STEP = 0.05  # As a part of the pause between two probes.
# A probe costs as much CPU as several grants. So replicas that are busy answering share this rate among them.
BUSY_PROBES_PER_S = 100

log = logging.getLogger(__name__)


@dataclass
class _Watch:
    """The schedule of one replica."""

    replica: ReplicaView  # As it was when it was last looked at.
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    woken: asyncio.Event = field(default_factory=asyncio.Event)  # Its pause is over.
    is_hurried: bool = False
    probed_at: float = -math.inf
    facts_due_at: float = -math.inf
    unready_since: float | None = None  # Since then it has been idle, and its probe has said 503.
    has_searched: bool = False  # It has been asked every engine's questions.
    probe_paths: list[str] = field(default_factory=list)  # Those that it has not been found to lack.


class Probes:
    """Tells the core what it finds, and calls `on_result` after each probe."""

    def __init__(self, core: Broker, on_result: Callable[[], object]) -> None:
        self._core = core
        self._on_result = on_result
        self._watches: dict[Hashable, _Watch] = {}
        self._running: tuple[TaskGroup, aiohttp.ClientSession] | None = None
        # By whether a replica is answering requests, so that no new or doubtful one waits behind those.
        self._pacers = {is_answering: Pacer(STARTS_AT_ONCE) for is_answering in (False, True)}

    async def run(self) -> None:
        async with new_http_session() as http, anyio.create_task_group() as tasks:
            self._running = tasks, http
            self.follow_fleet()
            await LoadReader(self._core, self._on_result, http).run()

    def follow_fleet(self) -> None:
        """Starts and stops tasks, after replicas were added or removed."""
        if self._running is None:
            return
        tasks, http = self._running
        wanted, now = self._core.views.to_probe(), monotonic()
        for identity in self._watches.keys() - wanted.keys():
            self._watches.pop(identity).scope.cancel()
        added = [
            self._core.views.replica(url, now) for key, url in wanted.items() if key not in self._watches
        ]
        for index, replica in enumerate(filter(None, added)):
            watch = self._watches[replica.identity] = _Watch(replica)
            tasks.start_soon(self._keep_probing, watch, http, index * START_GAP_S)

    def hurry(self, url: str) -> None:
        """Has a replica probed now."""
        if (replica := self._core.views.replica(url, monotonic())) and replica.identity in self._watches:
            watch = self._watches[replica.identity]
            watch.is_hurried = True
            watch.woken.set()

    async def _keep_probing(self, watch: _Watch, http: aiohttp.ClientSession, delay_s: float) -> None:
        with watch.scope:
            await anyio.sleep(delay_s)
            await self._pacers[False].wait()
            await self._read_facts(watch, http)  # This goes first, since the engine decides what to probe.
            while True:
                replica = self._look(watch)
                is_recent = monotonic() - watch.probed_at < len(self._watches) / BUSY_PROBES_PER_S
                if watch.is_hurried:
                    await self._probe(watch, http)
                elif not (is_recent and replica.is_answering):
                    await self._pacers[replica.is_answering].wait()
                    await self._probe(watch, http)
                await self._pause(watch)

    async def _pause(self, watch: _Watch) -> None:
        """Waits for a replica's next probe. One that is hurried has only the least pause."""
        replica, now = watch.replica, monotonic()
        interval_s = replica.probe_interval_s
        earliest = now + min(interval_s, MIN_PAUSE_S)
        if not watch.is_hurried:
            pause_s = interval_s if replica.was_ever_up else min(interval_s, UNTIL_FIRST_UP_S)
            watch.woken.clear()
            timer = asyncio.get_running_loop().call_later(_end_of_pause(now, pause_s) - now, watch.woken.set)
            try:
                await watch.woken.wait()
            finally:
                timer.cancel()
        if (left_s := earliest - monotonic()) > 0:
            await anyio.sleep(left_s)

    async def _probe(self, watch: _Watch, http: aiohttp.ClientSession) -> None:
        watch.is_hurried = False
        watch.probed_at, replica = monotonic(), watch.replica
        if replica.settings.protocol == "grpc":
            probe, detail = await probe_grpc(replica.access, replica.settings.health)
        else:
            own_paths = engine_named(replica.facts.engine).probe_paths
            watch.probe_paths = watch.probe_paths or list(
                dict.fromkeys([*own_paths, *PLAIN_SERVICE.probe_paths])  # A wrapper may move its probe.
            )
            probe, detail = await probe_http(http, replica, watch.probe_paths)
        if probe in (Probe.FAILED, Probe.TIMED_OUT) and is_local_shortage(detail):
            return  # It says nothing of the replica.
        if probe is Probe.FAILED:
            watch.probe_paths = []
        if probe in (Probe.FAILED, Probe.LOADING):
            watch.facts_due_at, watch.has_searched = -math.inf, False  # It may come back as something else.
        elif probe is Probe.PASSED and monotonic() >= watch.facts_due_at:
            await self._read_facts(watch, http)  # First, or it could be admitted with a wrong capacity.
        self._core.probed(replica.url, probe, detail, monotonic())
        self._on_result()
        replica = self._look(watch)
        engine = engine_named(replica.facts.engine)
        # What it takes after it has begun to drain delays its end, or meets it.
        watch.is_hurried |= replica.is_loading and bool(replica.is_passing) and engine.drains_while_unready
        if not (replica.is_loading and engine.reviving_path) or replica.in_flight or replica.access.device:
            watch.unready_since = None
        elif watch.unready_since is None:
            watch.unready_since = monotonic()
        elif monotonic() - watch.unready_since >= replica.settings.health.models_interval:
            await revive(http, replica)
            watch.unready_since = None

    async def _read_facts(self, watch: _Watch, http: aiohttp.ClientSession) -> None:
        if (replica := self._look(watch)).settings.protocol == "grpc":
            return
        facts, load, is_whole = await describe(http, replica, search=not watch.has_searched)
        if facts != replica.facts and is_local_shortage(""):
            return  # Some questions may not have been asked.
        if facts.refuses_key and not replica.facts.refuses_key:
            log.warning("Replica %s refused to list its models; check its api_key", replica.url)
        if is_whole:
            watch.has_searched = True
            watch.facts_due_at = monotonic() + replica.settings.health.models_interval
        if facts.engine != replica.facts.engine:
            watch.probe_paths = []
        self._core.described(replica.url, facts, monotonic())
        if load:
            self._core.load_read(replica.url, load, monotonic())

    def _look(self, watch: _Watch) -> ReplicaView:
        watch.replica = self._core.views.replica(watch.replica.url, monotonic()) or watch.replica
        return watch.replica


def _end_of_pause(now: float, pause_s: float) -> float:
    """Ends a pause up to a tenth early, at random, so that a fleet's probes spread out.

    It ends with the others of its step, since waking the process costs about as much as a probe.
    """
    step_s = pause_s * WAKING_STEP
    return (now + pause_s * random.uniform(0.9 + WAKING_STEP, 1)) // step_s * step_s
