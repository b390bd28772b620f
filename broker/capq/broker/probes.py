"""One task for each replica, which probes it and reads its facts. A replica's probes never overlap."""

from __future__ import annotations

import asyncio
import logging
import math
import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from time import monotonic
from typing import Any

import aiohttp
import anyio
from anyio.abc import TaskGroup

from capq.broker import engines
from capq.broker.core.fleet import Fleet
from capq.broker.core.health import Probe
from capq.broker.core.ledger import Replica
from capq.broker.grpc_probe import probe_grpc
from capq.broker.turnstile import Turnstile
from capq.protocol.proxies import proxy_for
from capq.protocol.tls import client_context, replica_files

MOST_ANSWER_BYTES = 16 << 20
SHORTEST_PAUSE_S = 0.1
UNTIL_FIRST_UP_S = 0.5
START_GAP_S = 0.002  # between the first probes of replicas, so that a large fleet does not stall the loop
STARTS_AT_ONCE = 4
# A probe costs as much CPU as several grants. So replicas that are busy answering share this rate among them.
BUSY_PROBES_PER_S = 100

log = logging.getLogger(__name__)


class _BadTlsFiles(aiohttp.ClientError):
    pass


class Probes:
    def __init__(self, fleet: Fleet, flush: Callable[[], None]) -> None:
        self._fleet = fleet
        self._flush = flush
        self._probers: dict[Replica, _Prober] = {}
        self._running: tuple[TaskGroup, aiohttp.ClientSession] | None = None
        # By whether a replica is answering requests, so that no new or doubtful one waits behind those.
        self._starts = {is_answering: Turnstile(STARTS_AT_ONCE) for is_answering in (False, True)}

    async def run(self) -> None:
        # A new connection each time: it tests more, and has no keep-alive race.
        connector = aiohttp.TCPConnector(limit=0, force_close=True, use_dns_cache=False)
        http = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
        async with http, anyio.create_task_group() as tasks:
            self._running = tasks, http
            self.follow_fleet()
            await anyio.sleep_forever()

    def follow_fleet(self) -> None:
        if self._running is None:
            return
        tasks, http = self._running
        wanted = {replica: None for replica in self._fleet.replicas.values() if _protocol(replica) != "none"}
        for replica in self._probers.keys() - wanted.keys():
            self._probers.pop(replica).scope.cancel()
        for index, replica in enumerate([each for each in wanted if each not in self._probers]):
            prober = self._probers[replica] = _Prober(replica, self._fleet, self._flush, http, self._starts)
            tasks.start_soon(prober.run, index * START_GAP_S)

    def hurry(self) -> None:
        """Probes now the replicas that a frontend could not reach."""
        while self._fleet.to_probe:
            replica = self._fleet.find(self._fleet.to_probe.pop())
            if replica in self._probers:
                self._probers[replica].hurried.set()


class _Prober:
    def __init__(
        self,
        replica: Replica,
        fleet: Fleet,
        flush: Callable[[], None],
        http: aiohttp.ClientSession,
        starts: dict[bool, Turnstile],
    ) -> None:
        self.scope = anyio.CancelScope()
        self.hurried = asyncio.Event()
        self._replica = replica
        self._fleet = fleet
        self._flush = flush
        self._http = http
        self._starts = starts
        self._facts_due_at = self._probed_at = -math.inf
        self._has_searched = False

    async def run(self, delay_s: float) -> None:
        with self.scope:
            await anyio.sleep(delay_s)
            await self._starts[False].wait()
            await self._read_facts()  # first, since the engine decides which path is cheap to probe
            while True:
                if self.hurried.is_set():
                    await self._round()
                elif not self._can_skip():
                    await self._starts[self._replica.health.is_answering(monotonic())].wait()
                    await self._round()
                health = self._replica.health
                interval = health.probe_interval_s
                await anyio.sleep(min(interval, SHORTEST_PAUSE_S))
                pause_s = interval if health.was_ever_up else min(interval, UNTIL_FIRST_UP_S)
                with anyio.move_on_after(pause_s * random.uniform(0.9, 1) - SHORTEST_PAUSE_S):
                    await self.hurried.wait()

    def _can_skip(self) -> bool:
        now = monotonic()
        is_recent = now - self._probed_at < len(self._fleet.replicas) / BUSY_PROBES_PER_S
        return is_recent and self._replica.health.is_answering(now)

    async def _round(self) -> None:
        self.hurried.clear()
        self._probed_at = monotonic()
        probe, detail = await self._probe()
        if probe is Probe.FAILED:
            self._facts_due_at, self._has_searched = -math.inf, False  # it may come back as something else
        elif probe is Probe.PASSED and monotonic() >= self._facts_due_at:
            await self._read_facts()  # before it is admitted, so that it never runs on a wrong capacity
        self._fleet.probed(self._replica.url, probe, detail, monotonic())
        self._flush()

    async def _probe(self) -> tuple[Probe, str]:
        settings = self._replica.health.settings
        if _protocol(self._replica) == "grpc":
            return await probe_grpc(self._replica.access, settings)
        path = settings.path or engines.probe_path(self._replica.facts.engine)
        try:
            with anyio.fail_after(settings.timeout):
                status, _ = await self._get(path)
        except TimeoutError:
            is_doubtful = self._replica.url.startswith("https:") and not self._replica.health.was_ever_up
            hint = "; does it speak plain http://?" if is_doubtful else ""
            return Probe.TIMED_OUT, f"GET {path} got no answer in {settings.timeout:g} s{hint}"
        except aiohttp.ClientError as error:
            return Probe.FAILED, _failure(error)
        if status == 407:
            return Probe.FAILED, "its proxy wants a login"
        # A service that has no such path has still shown that it is alive.
        if status < (400 if settings.path else 500) or (status == 501 and not settings.path):
            return Probe.PASSED, ""
        return Probe.FAILED, f"GET {path} answered {status}"

    async def _read_facts(self) -> None:
        """Keeps what is known when a question goes unanswered."""
        if _protocol(self._replica) == "grpc":
            return
        facts, settings = self._replica.facts, self._replica.health.settings
        with suppress(aiohttp.ClientError), anyio.move_on_after(settings.timeout) as timer:
            status, body = await self._get("/v1/models")
            if status == 503:
                return  # it is still loading
            health = self._replica.health
            had_refused, health.refuses_key = health.refuses_key, status in (401, 403)
            if health.refuses_key and not had_refused:
                log.warning(
                    "Replica %s answered %d for its models; check its api_key", self._replica.url, status
                )
            if status == 200:
                models = engines.parse_models(body)
                facts = replace(facts, models=models, engine=facts.engine or engines.engine_of(models))
            facts = await engines.read_engine(self._fetch, facts, search=not self._has_searched)
            self._has_searched, self._facts_due_at = True, monotonic() + settings.models_interval
        if timer.cancelled_caught:
            self._facts_due_at = monotonic() + min(settings.interval, settings.models_interval)
        self._fleet.described(self._replica.url, facts, monotonic())

    async def _fetch(self, path: str) -> bytes:
        with suppress(aiohttp.ClientError):
            status, body = await self._get(path)
            return body if status == 200 else b""
        return b""

    async def _get(self, path: str) -> tuple[int, bytes]:
        access, body = self._replica.access, bytearray()
        url = access.advertised_url or access.url
        options: Any = {"headers": access.headers, "proxy": proxy_for(url, access.proxy) or None}
        if url.startswith("https:"):
            options["server_hostname"] = access.tls_name or None
            try:
                options["ssl"] = client_context(replica_files(access), "http/1.1")
            except OSError as error:
                raise _BadTlsFiles(f"its pool's tls files cannot be used: {error}") from None
        async with self._http.get(url + path, allow_redirects=False, **options) as answer:
            while len(body) < MOST_ANSWER_BYTES and (data := await answer.content.readany()):
                body += data
            return answer.status, bytes(body)


def _protocol(replica: Replica) -> str:
    return replica.pools[0].settings.protocol if replica.pools else "none"


def _failure(error: aiohttp.ClientError) -> str:
    """Never the error's own text, which may repeat the request's headers."""
    if isinstance(error, _BadTlsFiles):
        return str(error)
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its certificate was not accepted; the pool's tls.ca names another authority to trust"
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake failed; does it speak plain http://?"
    if isinstance(error, aiohttp.ClientProxyConnectionError | aiohttp.ClientHttpProxyError):
        return "its proxy cannot be reached, or refuses to connect to it"
    if isinstance(error, aiohttp.ClientConnectorError):
        refused = isinstance(error.os_error, ConnectionRefusedError)
        return "it refuses connections" if refused else f"connecting failed ({error.os_error.strerror})"
    return "it closed the connection, or did not answer in HTTP"
