"""What every long-running capq process needs: its event loop, log and limits."""

from __future__ import annotations

import gc
import logging
import resource
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
import click

from capq.process.output import spooled_output

MAX_DESCRIPTORS = 1 << 20


def run_process(main: Callable[[], Awaitable[None]], log_level: int = logging.INFO) -> None:
    _raise_descriptor_limit()
    # The collector can run seldom: requests leave no cycles, and imported objects live for ever.
    # The middle generation stays small, since collecting it stalls every stream.
    gc.freeze()
    gc.set_threshold(20_000, 5, 80)
    try:
        with spooled_output():
            start_logging(log_level)
            anyio.run(main, backend_options={"use_uvloop": True})
    except* click.ClickException as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise error from None


def start_logging(level: int = logging.INFO) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)-7s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("capq").setLevel(level)
    logging.getLogger("aiohttp.server").disabled = True  # It logs a traceback for whatever is not HTTP.


def _raise_descriptor_limit() -> None:
    """Raises the limit on open files. The usual 1,024 would cap a worker at about 500 requests."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, MAX_DESCRIPTORS, 10_240):  # macOS refuses its own hard limit.
        if wanted >= soft:
            with suppress(ValueError, OSError):
                return resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return None
