"""What every long-running capq process needs: its event loop, log, limits and listening sockets."""

from __future__ import annotations

import ctypes
import errno
import gc
import logging
import resource
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
import click

from capq.protocol.addresses import BACKLOG, join

MOST_DESCRIPTORS = 1 << 20
KEPT_FREE_BYTES = 32 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def run_process(main: Callable[[], Awaitable[None]], log_level: int = logging.INFO) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)-7s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("capq").setLevel(log_level)
    logging.getLogger(
        "aiohttp.server"
    ).disabled = True  # it logs a traceback for each request that is not HTTP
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


def listen(host: str, port: int, flag: str, copies: int = 1) -> list[socket.socket]:
    """Copies share one port, and the kernel spreads connections over them."""
    try:
        # Without SO_REUSEPORT first, or a second capq would quietly share the port with the first.
        first = _bind(host, port, shared=False)
        if copies == 1:
            return [first]
        with first:
            port = first.getsockname()[1]
        return [_bind(host, port, shared=True) for _ in range(copies)]
    except (OSError, UnicodeError) as error:
        raise click.ClickException(f"cannot listen on {join(host, port)}: {_cause(error, flag)}") from None


def address_of(listener: socket.socket) -> str:
    """As a client on this host would call it."""
    host, port = listener.getsockname()[:2]
    return join(reachable(host), port)


def reachable(host: str) -> str:
    return "127.0.0.1" if host in ("0.0.0.0", "::") else host


def _bind(host: str, port: int, *, shared: bool) -> socket.socket:
    family, *_, address = min(
        socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda each: each[0]
    )
    return socket.create_server(
        address, family=family, backlog=BACKLOG, reuse_port=shared, dualstack_ipv6=host == "::"
    )


def _cause(error: OSError | UnicodeError, flag: str) -> str:
    if isinstance(error, socket.gaierror | UnicodeError) or error.errno == errno.EADDRNOTAVAIL:
        return "that is not an address of this host; try 127.0.0.1, or 0.0.0.0 for all of them"
    if error.errno == errno.EADDRINUSE:
        return f"the port is in use. Stop what has it, or choose another with {flag}"
    if error.errno == errno.EACCES:
        return f"permission denied. Choose a port above 1023 with {flag}"
    return str(error.strerror)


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
