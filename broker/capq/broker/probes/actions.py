"""Puts replicas to sleep and wakes them, as the core's actions say.

No request warms an engine up after a wake. Somebody is waiting by then, and would wait for that one too.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic

import aiohttp
import anyio

from capq.broker.core import Action, ActionKind, Broker, ReplicaView, SleepState
from capq.broker.probes.requests import NoAnswer, NobodyListens, new_http_session, request
from capq.engines import engine_named, recognition
from capq.engines.engine import UNEXPECTED_ANSWER, EngineFacts
from capq.engines.sleeping import UNKNOWN_KIND, BadStatus, Order, Sleeping, Sleepless
from capq.protocol.messages import ReplicaInfo

CHECK_TIMEOUT_S = 1.0
FLAGS_TIMEOUT_S = 15.0  # It leaves half of the shortest action for the sleep itself.
POLL_S = 0.1

_SHUT_OUT = (401, 403, 404, 405)

log = logging.getLogger(__name__)


class _Unwanted(Exception):
    """The core no longer wants an action."""


class _Server:
    """One replica's engine, for the length of one action."""

    def __init__(
        self, http: aiohttp.ClientSession, access: ReplicaInfo, engine: str, may_change: Callable[[], bool]
    ) -> None:
        self.took_s = 0.0  # From its first order until it had confirmed.
        self._http = http
        self._access = access
        self._engine = engine
        self._may_change = may_change

    async def act(self, kind: ActionKind) -> SleepState:
        sleeping = await self.sleeping()
        if kind is ActionKind.WAKE:
            if sleeping.wake_order:
                await self._change(sleeping, [sleeping.wake_order], to_asleep=False)
            return SleepState.AWAKE
        if kind is ActionKind.LOOK:
            states = {True: SleepState.ASLEEP, False: SleepState.AWAKE, None: SleepState.UNSURE}
            return states[await sleeping.is_asleep(self.get)]
        if kind is ActionKind.SLEEP or not await self._still_sleeps(sleeping):
            await self._sleep(sleeping)
        return SleepState.ASLEEP

    async def sleeping(self) -> Sleeping:
        """Finds how it sleeps. Its probes may not have reached it yet, and then it is asked what it is."""
        if not self._engine:
            status, body = await request(self._http, self._access, "/v1/models")
            if status >= 500:
                raise BadStatus("GET", "/v1/models", status, body)
            facts = recognition.with_models(EngineFacts(), body)
            self._engine = (
                facts.engine or (await recognition.read_engine(self._fetch, facts, search=True)).engine
            )
        if not (sleeping := engine_named(self._engine).sleeping):
            await self._fetch("/v1/models")  # One that is gone is in nobody's way.
            raise Sleepless(UNKNOWN_KIND)
        return sleeping

    async def vet(self, sleeping: Sleeping) -> None:
        """Raises Sleepless if its sleep would do harm, or would free no memory."""
        await sleeping.is_asleep(self.get)
        with anyio.move_on_after(FLAGS_TIMEOUT_S):
            await sleeping.check_flags(self.get)

    async def get(self, path: str) -> bytes:
        status, body = await request(self._http, self._access, path)
        if status != 200:
            raise BadStatus("GET", path, status, body)
        return body

    async def _fetch(self, path: str) -> bytes:
        with suppress(BadStatus):
            return await self.get(path)
        return b""

    async def _still_sleeps(self, sleeping: Sleeping) -> bool:
        """Takes silence for a yes, so that a frozen sleeper does not block its device."""
        with anyio.move_on_after(CHECK_TIMEOUT_S):
            return bool(await sleeping.is_asleep(self.get))
        return True

    async def _sleep(self, sleeping: Sleeping) -> None:
        """Waits for the requests that the core does not count, such as those of a frontend out of touch."""
        await self.vet(sleeping)
        while True:
            if not await sleeping.is_busy(self.get):
                try:
                    return await self._change(sleeping, await sleeping.sleep_orders(self.get), to_asleep=True)
                except BadStatus as error:
                    if not (sleeping.busy_error and sleeping.busy_error in error.body):
                        raise
            await anyio.sleep(POLL_S)

    async def _change(self, sleeping: Sleeping, orders: Sequence[Order], *, to_asleep: bool) -> None:
        began_at = monotonic()
        for path, fields in orders:
            if not self._may_change():
                raise _Unwanted
            status, body = await request(self._http, self._access, path, fields)
            if status != 200:
                raise BadStatus("POST", path, status, body)
        self.took_s = monotonic() - began_at
        while await sleeping.is_asleep(self.get) not in (to_asleep, None):  # An unload answers at once.
            await anyio.sleep(POLL_S)
            self.took_s = monotonic() - began_at


class Actions:
    """Runs each action in a task of its own, answers it once, and then calls `on_result`."""

    def __init__(self, core: Broker, on_result: Callable[[], object]) -> None:
        self._core = core
        self._on_result = on_result
        self._due: asyncio.Queue[Action] = asyncio.Queue()

    def start(self, action: Action) -> None:
        self._due.put_nowait(action)

    async def run(self) -> None:
        async with new_http_session() as http, anyio.create_task_group() as tasks:
            while True:
                tasks.start_soon(self._carry_out, await self._due.get(), http)

    async def _carry_out(self, action: Action, http: aiohttp.ClientSession) -> None:
        server = _Server(http, action.access, action.engine, lambda: self._core.may_act(action, monotonic()))
        found, cause = await _outcome(server, action)
        if found is SleepState.SLEEPLESS:
            log.error("Replica %s cannot share its device: %s", action.url, cause)
        elif found is SleepState.UNKNOWN and action.kind is not ActionKind.LOOK:
            verb = "wake" if action.kind is ActionKind.WAKE else "go to sleep"
            log.warning("Replica %s did not %s: %s", action.url, verb, cause)
        elif not cause and action.kind in (ActionKind.SLEEP, ActionKind.WAKE):
            log.debug("Replica %s is %s, after %.1f s", action.url, found.name.lower(), server.took_s)
        self._core.acted(action, found, cause, server.took_s, monotonic())
        self._on_result()


async def _outcome(server: _Server, action: Action) -> tuple[SleepState, str]:
    try:
        with anyio.fail_after(action.timeout_s):
            return await server.act(action.kind), ""
    except TimeoutError:
        return SleepState.UNKNOWN, f"it took over {action.timeout_s:.0f} s"
    except Sleepless as error:
        return SleepState.SLEEPLESS, str(error)
    except BadStatus as error:
        return SleepState.SLEEPLESS if error.status in _SHUT_OUT else SleepState.UNKNOWN, str(error)
    except NoAnswer as error:
        return SleepState.GONE if isinstance(error, NobodyListens) else SleepState.UNKNOWN, str(error)
    except _Unwanted:
        return SleepState.UNKNOWN, "it has restarted, or this broker no longer leads"
    except UNEXPECTED_ANSWER:
        return SleepState.UNKNOWN, "its answer was not that of its engine"


async def obstacle_to_sleep(http: aiohttp.ClientSession, replica: ReplicaView) -> str:
    """Says why a replica cannot share a device, if that can be found out. It changes nothing in it."""
    server = _Server(http, replica.access, replica.facts.engine, may_change=lambda: False)
    try:
        with suppress(NoAnswer, *UNEXPECTED_ANSWER), anyio.move_on_after(2 * FLAGS_TIMEOUT_S):
            await server.vet(await server.sleeping())
    except (Sleepless, BadStatus) as error:
        return str(error)
    return ""
