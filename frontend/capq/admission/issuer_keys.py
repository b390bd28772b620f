"""Keeps one issuer's public keys fresh, and keeps the last ones while the issuer is away."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic

import msgspec

from capq.admission import jwts
from capq.apis.errors import HttpError
from capq.protocol.messages import Issuer

REFRESH_S = 300.0
RETRY_S = 15.0
PAUSE_S = 2.0  # The least between two fetches, since anyone can make up a token that asks for one.
WAIT_S = 5.0

log = logging.getLogger(__name__)

FetchKeys = Callable[[Issuer], Awaitable[bytes]]
"""Gets an issuer's JWKS, within a limit on time. Raises FetchError."""


class FetchError(Exception):
    """An issuer's keys cannot be had. The message is for the log."""


class IssuerKeys:
    """Fetches from its start until `close`: at once, then every few minutes, and when a request asks."""

    def __init__(self, settings: Issuer, fetch: FetchKeys, on_withdrawal: Callable[[], None]) -> None:
        self.settings = settings
        self.keys: list[jwts.PublicKey] = []
        self.as_of = -math.inf  # When the last fetch that has ended began.
        self.trouble = ""  # Why that one failed, if it did.
        self._fetch = fetch
        self._on_withdrawal = on_withdrawal
        self._wanted, self._fetched = asyncio.Event(), asyncio.Event()
        self._task = asyncio.create_task(self._follow())

    def ask_for_fetch(self) -> asyncio.Event:
        """Gives an event for the end of the next fetch to end, which may have begun already."""
        self._wanted.set()
        return self._fetched

    def close(self) -> None:
        self._task.cancel()
        self._fetched.set()

    async def _follow(self) -> None:
        while True:
            self._wanted.clear()
            began_at = monotonic()
            trouble = await self._renew()
            if trouble and trouble != self.trouble:
                log.warning("Cannot get the keys of the issuer %s: %s", self.settings.issuer, trouble)
            elif self.trouble and not trouble:
                log.info("Got the keys of the issuer %s", self.settings.issuer)
            self.as_of, self.trouble = began_at, trouble
            self._fetched.set()
            self._fetched = asyncio.Event()
            await asyncio.sleep(PAUSE_S)
            with suppress(TimeoutError):
                async with asyncio.timeout(RETRY_S if trouble else REFRESH_S):
                    await self._wanted.wait()

    async def _renew(self) -> str:
        """Gives the cause, if it fails."""
        try:
            keys = await asyncio.to_thread(jwts.read_keys, await self._fetch(self.settings))
        except FetchError as error:
            return str(error)
        except (msgspec.MsgspecError, ValueError, RecursionError):
            return "its answer is no JWKS"
        except Exception:  # Were this task to end, a withdrawn key would stay good.
            log.exception("Fetching an issuer's keys failed")
            return "this frontend failed"
        old, self.keys = self.keys, keys
        if any(each not in keys for each in old):
            self._on_withdrawal()
        return "" if keys else "its JWKS has no public key that is fit for signatures"


async def until_fetched(fetched: asyncio.Event, asked_at: float) -> None:
    """Waits briefly, counting from when the request first asked. Raises HttpError."""
    try:
        async with asyncio.timeout(asked_at + WAIT_S - monotonic()):
            await fetched.wait()
    except TimeoutError:
        raise issuer_away() from None


def issuer_away() -> HttpError:
    return HttpError(
        503, "issuer_away", "the token's issuer has not given its keys; this frontend's log says why"
    )
