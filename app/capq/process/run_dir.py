"""A server's private folder, which holds its Unix sockets, its workers' metrics and its run-time changes."""

from __future__ import annotations

import socket
from contextlib import suppress
from pathlib import Path

import anyio
import click

ANSWER_S = 10.0
CHECK_S = 0.5


class RunDir:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self.broker_socket = self.path / "broker"
        self.control_socket = self.path / "control"

    def create(self, *, for_sockets: bool = False) -> None:
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self.path.stat().st_mode & 0o022:
                raise OSError(0, "others can write to it; name a folder of its own")
            if for_sockets and len(bytes(self.control_socket)) > 100:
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
            peer.connect(str(self.control_socket))
        except OSError:
            peer.close()
            return None
        return peer
