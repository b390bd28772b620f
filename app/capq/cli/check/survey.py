"""Looks at the fleet once, with the broker's own discovery and probes."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from time import monotonic
from urllib.parse import urlsplit

import anyio

from capq.broker.changes.storage import StoreError
from capq.broker.core import Broker, FleetView, ReplicaView
from capq.broker.discovery import answers
from capq.broker.discovery.source import DiscoveryError, Found, with_role
from capq.broker.election.elector import open_store
from capq.broker.overlay import Overlay
from capq.broker.probes import scheduler
from capq.broker.probes.actions import obstacle_to_sleep
from capq.broker.probes.requests import new_http_session
from capq.config.schema import Config
from capq.net.addresses import DEFAULT_PORTS

DISCOVERY_S = 30
ELECTION_S = 30
LOADING_S = 30
LOOKUP_S = 5
POLL_S = 0.05
POLL_S_FOR_EACH = 0.0003  # Each look goes through every replica, so a large fleet gets fewer.

Socket = tuple[str, int, str]  # An IP address, a port and a base path.
OnLoading = Callable[[list[ReplicaView], float], None]


# asyncio takes the repr of a run's result. That has each replica's pool, so takes quadratic time.
@dataclass(repr=False)
class Survey:
    fleet: FleetView = field(init=False)
    discovery_failures: dict[str, str] = field(default_factory=dict)  # By pool.
    election_failure: str = ""
    sockets: dict[str, set[Socket]] = field(default_factory=dict)  # By the replica's URL.
    obstacles_to_sleep: dict[str, str] = field(default_factory=dict)  # The same.


async def survey(config: Config, wait_s: float | None, on_loading: OnLoading) -> Survey:
    """Discovers and probes the replicas, and reads the election's store.

    With `wait_s` it waits for every replica that fails, and else only for those that answer 503.
    """
    found, overlay = Survey(), Overlay(config)
    async with anyio.create_task_group() as tasks:
        if config.broker.elect:
            tasks.start_soon(_read_store, config, found)
        for name in config.pools:
            tasks.start_soon(_discover, name, overlay, found)
    core = Broker("check", config.broker, overlay.pools(), monotonic(), recover=False)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(_probe, core, wait_s, on_loading)
        for replica in core.views.replicas(monotonic()):
            tasks.start_soon(_look_up, replica, found)
    found.fleet = core.views.fleet(monotonic())
    async with anyio.create_task_group() as tasks:
        for replica in found.fleet.replicas:
            if replica.access.device and replica.is_passing:
                tasks.start_soon(_read_sleep_flags, replica, found)
    return found


async def _read_sleep_flags(replica: ReplicaView, into: Survey) -> None:
    async with new_http_session() as http:
        if obstacle := await obstacle_to_sleep(http, replica):
            into.obstacles_to_sleep[replica.url] = obstacle


async def _read_store(config: Config, into: Survey) -> None:
    """Reads the election's store. It claims nothing, and writes nothing."""
    store = open_store(config.broker)
    try:
        with anyio.fail_after(ELECTION_S):
            await store.read()
    except StoreError as error:
        into.election_failure = str(error)
    except TimeoutError:
        into.election_failure = f"its store gave no answer in {ELECTION_S} s"
    finally:
        await store.close()


async def _discover(name: str, overlay: Overlay, into: Survey) -> None:
    pool = overlay.config.pools[name]
    replicas: Found = {}
    try:
        if pool.discovery and not pool.discovery.registration:
            with anyio.fail_after(DISCOVERY_S):
                for role, settings in pool.discovery.by_role().items():
                    async with aclosing(answers(settings, pool.protocol)) as source:
                        replicas |= with_role(await anext(source), role)
    except DiscoveryError as error:
        into.discovery_failures[name] = str(error)
    except TimeoutError:
        into.discovery_failures[name] = f"it gave no answer in {DISCOVERY_S} s"
    overlay.set_discovered(name, replicas, is_settled=True)


async def _probe(core: Broker, wait_s: float | None, on_loading: OnLoading) -> None:
    """Probes until each replica has passed or failed, and then waits for those that are loading a model."""

    def loading() -> list[ReplicaView]:
        failing = (each for each in core.views.replicas(monotonic()) if not each.is_passing)
        return [each for each in failing if each.is_loading or (wait_s and not each.drained)]

    poll_s = max(POLL_S, POLL_S_FOR_EACH * len(core.views.replicas(monotonic())))
    scheduler.log.setLevel(logging.ERROR)  # The report would repeat its warnings.
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(scheduler.Probes(core, lambda: None).run)
        while any(replica.is_passing is None for replica in core.views.replicas(monotonic())):
            await anyio.sleep(poll_s)
        if loading():
            patience_s = LOADING_S if wait_s is None else wait_s
            on_loading(loading(), patience_s)
            with anyio.move_on_after(patience_s):
                while loading():
                    await anyio.sleep(poll_s)
        tasks.cancel_scope.cancel()


async def _look_up(replica: ReplicaView, into: Survey) -> None:
    access = replica.access
    if replica.settings.protocol == "none" or replica.settings.provider or access.proxy:
        return
    url = urlsplit(access.advertised_url or access.url)
    port = url.port or DEFAULT_PORTS[url.scheme]
    with suppress(OSError), anyio.move_on_after(LOOKUP_S):
        found = await anyio.getaddrinfo(url.hostname, port)
        into.sockets[replica.url] = {(address[0], port, url.path) for *_, address in found}
