"""What every long-running capq process needs: its event loop, log and limits."""

from __future__ import annotations

import ctypes
import gc
import logging
import resource
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
import click

MOST_DESCRIPTORS = 1 << 20
KEPT_FREE_BYTES = 32 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def run_process(main: Callable[[], Awaitable[None]], log_level: int = logging.INFO) -> None:
    start_logging(log_level)
    _raise_descriptor_limit()
    _keep_freed_memory()
    # Requests leave no cycles, so the collector has little to find, and what is imported never dies.
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
    try:
        anyio.run(main, backend_options={"use_uvloop": True})
    except* click.ClickException as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise error from None


def start_logging(level: int = logging.INFO) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)-7s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("capq").setLevel(level)
    logging.getLogger("aiohttp.server").disabled = True  # it logs a traceback for whatever is not HTTP


def _keep_freed_memory() -> None:
    """glibc hands a body's memory back to the kernel as it is freed, and faults it in again for the next."""
    with suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        mallopt(_M_TRIM_THRESHOLD, KEPT_FREE_BYTES)


def _raise_descriptor_limit() -> None:
    """The usual 1,024 would be a hidden cap of about 500 requests."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, MOST_DESCRIPTORS, 10_240):  # macOS refuses its own hard limit
        if wanted >= soft:
            with suppress(ValueError, OSError):
                return resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return None
