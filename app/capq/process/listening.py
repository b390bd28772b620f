"""Listening sockets, with errors that name the flag to change."""

from __future__ import annotations

import errno
import socket
import sys

import click

from capq.net.addresses import BACKLOG, join

# Elsewhere, as on macOS, SO_REUSEPORT gives every connection to one of the sockets.
KERNEL_SPREADS = sys.platform == "linux"


def listen(host: str, port: int, flag: str, copies: int = 1) -> list[socket.socket]:
    """Binds `copies` sockets to one port if the kernel spreads connections over them, else one to share."""
    try:
        # The first bind has no SO_REUSEPORT, so that it fails if another capq has the port.
        first = _bind(host, port, shared=False)
        if copies == 1 or not KERNEL_SPREADS:
            return [first]
        with first:
            port = first.getsockname()[1]
        return [_bind(host, port, shared=True) for _ in range(copies)]
    except (OSError, UnicodeError) as error:
        raise click.ClickException(f"cannot listen on {join(host, port)}: {_cause(error, flag)}") from None


def address_of(listener: socket.socket) -> str:
    """Returns the address at which a client on this host reaches the socket."""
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
