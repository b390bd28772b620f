"""How a frontend takes over the listening sockets of the one that runs in the same --run-dir.

    successor                         predecessor
    connects to `control`     -->     stops its own broker, if it has one, and serves on by its shares
                              <--     sends the listening sockets, and which replicas are ejected
    starts; its workers accept
    once they can grant
    takes over `control`      -->     stops accepting, finishes its requests, and exits

The sockets never close, so no connection is refused. If the successor dies first, the predecessor goes on.
"""

from __future__ import annotations

import json
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import anyio
import click

from capq.process.run_dir import CHECK_S, RunDir

MAX_SOCKETS = 250  # about what one message can carry
MAX_MESSAGE_BYTES = 1 << 20

_TAKE, _DONE = b"take", b"done"


@dataclass
class Predecessor:
    """The frontend that is being replaced, and what it has sent."""

    connection: socket.socket
    sockets: list[socket.socket]
    ejected: list[str]

    def dismiss(self) -> None:
        """Tells it to stop accepting."""
        with self.connection, suppress(OSError):
            self.connection.sendall(_DONE)


def take_sockets(folder: RunDir, *, take_over: bool) -> Predecessor | None:
    """Takes the sockets of the frontend that runs in the folder. If none runs, it deletes stale metrics."""
    if (peer := folder.connect()) is None:
        for stale in folder.path.glob("*.metrics"):
            stale.unlink()
        return None
    try:
        if not take_over:
            raise click.ClickException(f"a frontend runs in {folder.path}; --take-over replaces it")
        peer.sendall(_TAKE)
        text, descriptors, _, _ = socket.recv_fds(peer, MAX_MESSAGE_BYTES, MAX_SOCKETS)
        while not text.endswith(b"\n") and (more := peer.recv(MAX_MESSAGE_BYTES)):
            text += more
        return Predecessor(peer, [socket.socket(fileno=each) for each in descriptors], json.loads(text))
    except (OSError, ValueError):
        raise click.ClickException(f"the frontend in {folder.path} did not hand over its sockets") from None


class ControlSocket:
    """Listens for a successor. Making one takes the socket's path from the predecessor, if there is any."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._listener = self._bind()

    def close(self) -> None:
        self._listener.close()

    async def next_successor(self) -> socket.socket:
        """Waits for a successor to connect, and meanwhile binds the socket again if it is deleted."""
        while True:
            with anyio.move_on_after(CHECK_S) as waiting:
                await anyio.wait_readable(self._listener)
            try:
                if not waiting.cancelled_caught:
                    with self._listener.accept()[0] as peer:
                        if await _read(peer) == _TAKE:
                            return socket.socket(fileno=peer.detach())
                elif not await anyio.Path(self._path).exists():
                    old, self._listener = self._listener, self._bind()
                    old.close()
            except OSError:  # The folder is missing, or there is no descriptor.
                await anyio.sleep(CHECK_S)

    def _bind(self) -> socket.socket:
        self._path.unlink(missing_ok=True)
        control = socket.create_server(str(self._path), family=socket.AF_UNIX)
        self._path.chmod(0o600)
        return control


async def send_sockets(peer: socket.socket, sockets: list[socket.socket], ejected: list[str]) -> bool:
    """Sends the sockets to a successor. Returns True once it has taken over, and False if it dies first."""
    try:
        socket.send_fds(peer, [b" "], [each.fileno() for each in sockets])
        peer.sendall(json.dumps(ejected).encode() + b"\n")
    except OSError:
        return False
    return await _read(peer) == _DONE


async def _read(peer: socket.socket) -> bytes:
    await anyio.wait_readable(peer)
    with suppress(OSError):
        return peer.recv(len(_TAKE))
    return b""
