"""A server's private folder, and the handover of a frontend's sockets to a successor.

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
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import anyio
import click

MAX_SOCKETS = 250  # about what one message can carry
MAX_MESSAGE_BYTES = 1 << 20
ANSWER_S = 10.0
CHECK_S = 0.5

_TAKE, _DONE = b"take", b"done"


@dataclass
class Handover:
    sockets: list[socket.socket]
    ejected: list[str]
    predecessor: socket.socket


class RunDir:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self.broker_socket = self.path / "broker"
        self._control = str(self.path / "control")

    def create(self, *, for_sockets: bool = False) -> None:
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self.path.stat().st_mode & 0o022:
                raise OSError(0, "others can write to it; name a folder of its own")
            if for_sockets and len(self._control.encode()) > 100:
                raise OSError(0, "its path is too long for a Unix socket; keep it under 90 characters")
        except OSError as error:
            raise click.ClickException(f"cannot use {self.path} as --run-dir: {error.strerror}") from None

    async def keep(self) -> None:
        """Makes the folder again whenever it is deleted, as cleaners of temporary files do."""
        while True:
            await anyio.sleep(CHECK_S)
            with suppress(click.ClickException):
                await anyio.to_thread.run_sync(self.create, abandon_on_cancel=True)

    def connect(self) -> socket.socket | None:
        """Connects to the frontend that runs here. Returns None if there is none."""
        peer = socket.socket(socket.AF_UNIX)
        peer.settimeout(ANSWER_S)
        try:
            peer.connect(self._control)
        except OSError:
            peer.close()
            return None
        return peer

    def take_handover(self, *, take_over: bool) -> Handover | None:
        """Takes the sockets of the frontend that runs here. Returns None if there is none."""
        if (peer := self.connect()) is None:
            for stale in self.path.glob("*.metrics"):
                stale.unlink()
            return None
        try:
            if not take_over:
                raise click.ClickException(f"a frontend runs in {self.path}; --take-over replaces it")
            peer.sendall(_TAKE)
            text, descriptors, _, _ = socket.recv_fds(peer, MAX_MESSAGE_BYTES, MAX_SOCKETS)
            while not text.endswith(b"\n") and (more := peer.recv(MAX_MESSAGE_BYTES)):
                text += more
            return Handover([socket.socket(fileno=each) for each in descriptors], json.loads(text), peer)
        except (OSError, ValueError):
            raise click.ClickException(f"the frontend in {self.path} did not hand over its sockets") from None

    @contextmanager
    def listening(self, handover: Handover | None) -> Iterator[None]:
        """Takes over the control socket, and tells the predecessor, if any, to stop accepting."""
        self._listener = self._bind()
        try:
            if handover:
                with handover.predecessor, suppress(OSError):
                    handover.predecessor.sendall(_DONE)
            yield
        finally:
            self._listener.close()

    async def next_successor(self) -> socket.socket:
        """Waits for one, and meanwhile binds the control socket again if it is deleted."""
        while True:
            with anyio.move_on_after(CHECK_S) as waiting:
                await anyio.wait_readable(self._listener)
            try:
                if not waiting.cancelled_caught:
                    with self._listener.accept()[0] as peer:
                        if await _read(peer) == _TAKE:
                            return socket.socket(fileno=peer.detach())
                elif not await anyio.Path(self._control).exists():
                    old, self._listener = self._listener, self._bind()
                    old.close()
            except OSError:  # The folder is missing, or there is no descriptor.
                await anyio.sleep(CHECK_S)

    def _bind(self) -> socket.socket:
        Path(self._control).unlink(missing_ok=True)
        control = socket.create_server(self._control, family=socket.AF_UNIX)
        Path(self._control).chmod(0o600)
        return control


async def hand_over(peer: socket.socket, sockets: list[socket.socket], ejected: list[str]) -> bool:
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
