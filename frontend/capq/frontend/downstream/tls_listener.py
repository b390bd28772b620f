"""Accepts TLS connections. The event loop's own server would hide those that never finish their handshake."""

from __future__ import annotations

import asyncio
import socket
import ssl
from contextlib import suppress

from capq.frontend.downstream.connection import SURPLUS_S, ServerState
from capq.frontend.downstream.http1 import Http1Connection

PAUSE_S = 0.05
SHUTDOWN_S = 86_400.0  # The `write` timer ends a closing connection, and spares a client that still reads.


class TlsListener:
    def __init__(self, listener: socket.socket, context: ssl.SSLContext, server: ServerState) -> None:
        self._listener, self._context, self._server = listener, context, server
        self._loop = asyncio.get_running_loop()
        self._handshakes: set[asyncio.Task[None]] = set()
        listener.setblocking(False)
        self._listen()

    def close(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.remove_reader(self._listener.fileno())
            self._listener.close()

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        server = self._server
        try:
            client, address = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # There is no descriptor, and the socket stays readable.
            self._loop.remove_reader(self._listener.fileno())
            self._loop.call_later(PAUSE_S, self._listen)
            return
        handshake = _Handshake(client, address[0])
        if server.seats.take(handshake, server.settings.limits.connections):
            timeout_s = server.settings.timeouts.head
        elif len(self._handshakes) + server.surplus < server.seats.max_surplus:
            timeout_s = SURPLUS_S
        else:
            client.close()
            return
        task = self._loop.create_task(self._shake_hands(handshake, timeout_s))
        self._handshakes.add(task)
        task.add_done_callback(self._handshakes.discard)

    async def _shake_hands(self, handshake: _Handshake, timeout_s: float) -> None:
        connection = Http1Connection(self._server)
        connection.predecessor = handshake
        with suppress(OSError):
            await self._loop.connect_accepted_socket(
                connection.as_protocol,
                handshake.client,
                ssl=self._context,
                ssl_handshake_timeout=timeout_s,
                ssl_shutdown_timeout=SHUTDOWN_S,
            )
        self._server.seats.free(handshake)


class _Handshake:
    """Holds a connection's seat until the connection is made."""

    is_busy = False

    def __init__(self, client: socket.socket, peer: str) -> None:
        self.client, self.peer = client, peer

    def abort_connection(self) -> None:
        with suppress(OSError):
            self.client.shutdown(socket.SHUT_RDWR)  # The event loop owns the descriptor, and closes it.
