"""Finds the folder in which a server without a run dir keeps what must outlive it.

A restart must find the same folder, and no unrelated capq may. So a folder belongs to one address, and to the
names that the server was last started with: its file of settings, or else its replicas. One name in common is
enough, so that a replica can be added or removed.
"""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from capq.config.schema import Config
from capq.net.addresses import replica_key
from capq.net.locks import try_lock

NAMES_FILE = "started-with"

log = logging.getLogger(__name__)


@contextmanager
def state_folder(config: Config, file: Path | None, *, has_broker: bool) -> Iterator[Path | None]:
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
            folder: Path | None = _claim(root, address, names, stack)
        except (OSError, RuntimeError) as error:
            log.warning("Nothing will be kept over a restart, since there is no --run-dir, and: %s", error)
            folder = None
        yield folder


def _names(config: Config, file: Path | None) -> set[str]:
    if file and file.expanduser().is_file():  # A link is not followed, since Kubernetes changes its target.
        return {f"file {os.path.abspath(file.expanduser())}"}  # noqa: PTH100
    urls = {f"replica {replica_key(each.url)}" for pool in config.pools.values() for each in pool.replicas}
    return urls or {f"folder {Path.cwd()}"}


def _claim(root: Path, address: str, names: set[str], stack: ExitStack) -> Path:
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    known = [each.parent for each in sorted(root.glob(f"{address}_*/{NAMES_FILE}")) if names & _read(each)]
    folder, numbers = next((each for each in known if try_lock(each, stack)), None), count(1)
    while not folder:
        with suppress(FileExistsError):
            (new := root / f"{address}_{next(numbers)}").mkdir(mode=0o700)
            folder = new if try_lock(new, stack) else None
    if _read(folder / NAMES_FILE) != names:
        (draft := folder / f"{NAMES_FILE}.new").write_bytes(b"\n".join(map(os.fsencode, sorted(names))))
        draft.replace(folder / NAMES_FILE)
    return folder


def _read(path: Path) -> set[str]:
    return set(os.fsdecode(path.read_bytes()).splitlines()) if path.exists() else set()
