"""Waiting for things to happen, with a limit that only a real fault should reach."""

import asyncio
import contextlib
import inspect
import time

PATIENCE_S = 30
_ANYTHING_TRUE = object()


async def eventually(probe, *, equals=_ANYTHING_TRUE, timeout=PATIENCE_S):
    """Calls `probe`, which may be async, until its value is true or equals `equals`. Returns that value."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    pause = 0.002
    while True:
        value = probe()
        if inspect.isawaitable(value):
            value = await value
        if value if equals is _ANYTHING_TRUE else value == equals:
            return value
        if time.monotonic() > deadline:
            wanted = "something true" if equals is _ANYTHING_TRUE else repr(equals)
            raise AssertionError(f"waited {timeout} s for {wanted}, and the last value was {value!r:.2000}")
        await asyncio.sleep(pause)
        pause = min(pause * 1.5, 0.1)


class Changes:
    """Lets tasks sleep until a callback has made their condition true."""

    def __init__(self):
        self._event = asyncio.Event()

    def announce(self):
        self._event.set()

    async def until(self, condition, what):
        __tracebackhide__ = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE_S):
                while not condition():
                    self._event.clear()
                    await self._event.wait()
                return
        raise AssertionError(f"waited {PATIENCE_S} s for {what}")
