"""Probes an HTTP replica, and reads what its engine tells of itself."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

import aiohttp
import anyio

from capq.broker.core import Probe, ReplicaView
from capq.broker.probes.requests import NoAnswer, request
from capq.engines import ENGINES, engine_named, recognition
from capq.engines.engine import EngineFacts, EngineLoad
from capq.protocol.messages import ReplicaInfo

TEST_TIMEOUT_S = 60.0
LOAD_TIMEOUT_S = 2.5  # A stall is found only when a read ends, so reads of a frozen server must end soon.

_NO_SUCH_PATH = (404, 405, 501)


async def probe_http(
    http: aiohttp.ClientSession, replica: ReplicaView, paths: list[str]
) -> tuple[Probe, str]:
    """Gives a verdict, and its cause if it is a bad one.

    It probes the first of `paths`. Those that the server lacks are taken off the list, down to the last.
    """
    settings = replica.settings.health
    if harmful := _generating_probes(replica):
        paths[:] = [each for each in paths if each not in harmful] or ["/v1/models"]
        settings = settings.model_copy(update={"path": ""}) if settings.path in harmful else settings
    path = settings.path or paths[0]
    try:
        async with asyncio.timeout(settings.timeout):
            status, _ = await request(http, replica.access, path)
            while status in _NO_SUCH_PATH and len(paths) > 1 and not settings.path:
                del paths[0]
                status, _ = await request(http, replica.access, path := paths[0])
    except TimeoutError:
        is_doubtful = replica.url.startswith("https:") and not replica.was_ever_up
        hint = "; does it speak plain http://?" if is_doubtful else ""
        return Probe.TIMED_OUT, f"GET {path} got no answer in {settings.timeout:g} s{hint}"
    except NoAnswer as error:
        return Probe.FAILED, str(error)
    if status == 407:
        return Probe.FAILED, "its proxy wants a login"
    if status in _NO_SUCH_PATH:
        # A plain service that has none of the paths has still shown that it is alive. An engine has one.
        passes = not (settings.path or replica.facts.engine)
    else:
        passes = status < (400 if settings.path else 500)
    if passes:
        return Probe.PASSED, ""
    return Probe.LOADING if status == 503 else Probe.FAILED, f"GET {path} answered {status}"


def _generating_probes(replica: ReplicaView) -> list[str]:
    """Lists the probes that could harm a replica with a device. It may go to sleep under any of them."""
    if not replica.access.device:
        return []
    engines = [engine_named(replica.facts.engine)] if replica.facts.engine else ENGINES
    return [path for each in engines if each.sleeping for path in each.sleeping.generating_probes]


class Description(NamedTuple):
    """What one round of questions has found out about a replica."""

    facts: EngineFacts  # What the replica did not tell stays as it was known.
    load: EngineLoad | None = None
    is_whole: bool = False  # It answered everything.


async def describe(http: aiohttp.ClientSession, replica: ReplicaView, *, search: bool) -> Description:
    """Reads a replica's facts, and its load if that does no harm."""
    facts = replica.facts
    pages: dict[str, bytes] = {}

    async def fetch_once(path: str) -> bytes:
        if path not in pages:
            pages[path] = await _fetch(http, replica.access, path)
        return pages[path]

    with suppress(NoAnswer), anyio.move_on_after(replica.settings.health.timeout):
        status, body = await request(http, replica.access, "/v1/models")
        if status == 503:
            return Description(facts)  # It is still loading.
        facts = replace(facts, refuses_key=status in (401, 403))
        if status == 200:
            facts = recognition.with_models(facts, body)
        facts = await recognition.read_engine(fetch_once, facts, search=search)
        facts = await recognition.read_cache(fetch_once, facts)
        engine = engine_named(facts.engine)
        load = (
            None if engine.is_disturbed_by_reads(facts) else await recognition.read_load(fetch_once, engine)
        )
        return Description(facts, load, is_whole=True)
    return Description(facts)


async def read_load(http: aiohttp.ClientSession, replica: ReplicaView) -> EngineLoad | None:
    """Asks an engine what it is doing. Gives None if it does not tell. Raises TimeoutError."""
    with anyio.fail_after(min(replica.settings.health.timeout, LOAD_TIMEOUT_S)):
        fetch = partial(_fetch, http, replica.access)
        return await recognition.read_load(fetch, engine_named(replica.facts.engine))


class Test(Enum):
    """How a test request has ended."""

    SERVED = auto()
    REFUSED = auto()  # The HTTP server has turned it away, which says nothing of the engine behind that.
    FAILED = auto()


async def send_test(http: aiohttp.ClientSession, replica: ReplicaView, rank: int) -> Test:
    """Sends one of an engine's ranks a request that makes it work, and waits."""
    facts, model = replica.facts, {"model": next(iter(replica.facts.models), None)}
    counts_by_rank = bool(replica.load and len(replica.load.ranks) > 1)
    named_rank = (facts.first_rank or 0) + rank if counts_by_rank else None
    with suppress(NoAnswer), anyio.move_on_after(TEST_TIMEOUT_S):
        for path, body in engine_named(facts.engine).test_requests:
            if counts_by_rank and not body:
                continue  # An engine's own test goes to any rank.
            status, _ = await request(http, replica.access, path, body and {**body, **model}, named_rank)
            if status < 300 or status >= 500:
                return Test.SERVED if status < 300 else Test.FAILED
        return Test.REFUSED
    return Test.FAILED


async def revive(http: aiohttp.ClientSession, replica: ReplicaView) -> None:
    """Has an engine look at its own health again, once it works. Asked sooner, it would find itself ill."""
    if await send_test(http, replica, 0) is not Test.FAILED:
        with anyio.move_on_after(TEST_TIMEOUT_S):
            await _fetch(http, replica.access, engine_named(replica.facts.engine).reviving_path)


async def _fetch(http: aiohttp.ClientSession, access: ReplicaInfo, path: str) -> bytes:
    with suppress(NoAnswer):
        status, body = await request(http, access, path)
        return body if status == 200 else b""
    return b""
