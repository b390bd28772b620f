"""Finds the folder in which a server without a run dir keeps what must outlive it.

A restart must find the same folder, and no unrelated capq may. So a folder belongs to one address, and to the
server's file of settings. Until it has one, it belongs to the replicas that the server was last started with.
One in common is enough, so that a replica can be added or removed, and a file can take the flags' place.
"""

from __future__ import annotations

import logging
import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import click

from capq.config.schema import Config
from capq.net.addresses import replica_key
from capq.net.locks import try_lock
from capq.process.listening import listen

NAMES_FILE = "started-with"
FILE = "file"
EXIT_WAIT_S = 10.0

log = logging.getLogger(__name__)


@contextmanager
def state_folder(
    config: Config, file: Path | None, *, has_broker: bool, port_flag: str
) -> Iterator[Path | None]:
    """Holds the folder within the block. It yields None if there can be none, as on a read-only disk."""
    server = config.broker if has_broker else config.frontend
    address = re.sub(r"[^\w.]+", "-", f"{server.host or '127.0.0.1'}-{server.port}").strip("-")
    names = (
        _names(config, file)
        if has_broker
        else {f"broker {each}" for each in config.frontend.broker.split(",")}
    )
    with ExitStack() as stack:
        try:
            root = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state").absolute() / "capq"
            folders = {each.parent: _read(each) for each in sorted(root.glob(f"{address}_*/{NAMES_FILE}"))}
            known = _known(folders, names)
            if has_broker and server.port and not (known or config.tenants or config.issuers):
                _keep_door_shut([folder for folder, theirs in folders.items() if names & theirs])
            if known and not has_broker:  # Frontends can share one, since each worker has its own in it.
                folder: Path | None = known[0]
            elif known and server.port:
                if not try_lock(known[0], stack):
                    listen(server.host or "127.0.0.1", server.port, port_flag)[0].close()
                    _wait_for_lock(known[0], stack)
                folder = known[0]
            else:
                free = next((each for each in known if try_lock(each, stack)), None)
                folder = free or _new(root, address, stack)
            if folder:
                _note(folder, names, is_known=folder in known)
        except (OSError, RuntimeError) as error:
            log.warning("Nothing will be kept over a restart, since there is no --run-dir, and: %s", error)
            folder = None
        yield folder


def _names(config: Config, file: Path | None) -> set[str]:
    urls = {f"replica {replica_key(each.url)}" for pool in config.pools.values() for each in pool.replicas}
    names = urls or {f"folder {Path.cwd()}"}
    if file and file.expanduser().is_file():  # A link is not followed, since Kubernetes changes its target.
        names.add(f"{FILE} {os.path.abspath(file.expanduser())}")  # noqa: PTH100
    return names


def _known(folders: dict[Path, set[str]], names: set[str]) -> list[Path]:
    """Lists the folders that may be its own: those of its file, and then by the names in common."""

    def likeness(folder: Path) -> float:
        if file := next((each for each in folders[folder] if each.startswith(FILE)), None):
            return math.inf if file in names else 0
        return len(names & folders[folder])

    return sorted(filter(likeness, folders), key=likeness, reverse=True)


def _keep_door_shut(folders: list[Path]) -> None:
    """Refuses to serve without keys what needed them before, as after the file of settings was moved."""
    for folder in folders:
        if any(folder.glob("*-needs-keys")):
            cause = f"a capq on this port had tenants for these replicas, and kept them in {folder}"
            raise click.ClickException(f"{cause}. Name that as --run-dir, or another folder to start afresh")


def _wait_for_lock(folder: Path, stack: ExitStack) -> None:
    """Waits for a predecessor that has freed its port to exit. A new folder would lack the keys."""
    deadline = time.monotonic() + EXIT_WAIT_S
    while not try_lock(folder, stack):
        if time.monotonic() > deadline:
            raise click.ClickException(f"another capq still uses {folder}; stop it, or name a --run-dir")
        time.sleep(0.05)


def _new(root: Path, address: str, stack: ExitStack) -> Path:
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    numbers = count(1)
    while True:
        with suppress(FileExistsError):
            (folder := root / f"{address}_{next(numbers)}").mkdir(mode=0o700)
            if try_lock(folder, stack):
                return folder


def _note(folder: Path, names: set[str], *, is_known: bool) -> None:
    try:
        if _read(folder / NAMES_FILE) != names:
            (draft := folder / f"{NAMES_FILE}.new").write_bytes(b"\n".join(map(os.fsencode, sorted(names))))
            draft.replace(folder / NAMES_FILE)
    except OSError:
        if not is_known:  # A full disk must not cost a server the store that it has.
            raise


def _read(path: Path) -> set[str]:
    return set(os.fsdecode(path.read_bytes()).splitlines()) if path.exists() else set()
