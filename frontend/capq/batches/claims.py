"""Decides which worker runs a batch. These objects are under `open/OWNER/ID/`:

| Name      | Meaning                                                                                  |
|-----------|------------------------------------------------------------------------------------------|
| `open`    | The batch has not been wound up                                                          |
| `claim-N` | The maker of the highest runs the batch, and rewrites it each second with its progress   |
| `free-N`  | The holder of that claim has left                                                        |
| `cancel`  | Its client has cancelled it, at the time that this holds                                 |

So one listing shows all that a worker must know. Each worker times a holder's silence by its own clock.
A claim only saves work: two workers that both run a batch leave the same kind of results, and one ends it.
"""

from __future__ import annotations

from collections import defaultdict

from msgspec import Struct

from capq.batches.layout import Progress, pack
from capq.batches.store import BatchStore, Entry

OPEN, CANCEL = "open", "cancel"


class Claim(Struct):
    beat: int  # It makes each write differ from the last.
    progress: Progress


class Standing:
    """What a listing says of one batch."""

    def __init__(self, entries: dict[str, Entry]) -> None:
        self.is_open = OPEN in entries
        self.is_cancelled = CANCEL in entries
        self.epoch = max((int(name[6:]) for name in entries if name.startswith("claim-")), default=0)
        self.is_free = not self.epoch or f"free-{self.epoch}" in entries
        self.last_beat = self.epoch, entries.get(f"claim-{self.epoch}")


def standing_of(store: BatchStore, path: str) -> Standing:
    return Standing(store.under(f"open/{path}"))


def standings(store: BatchStore) -> dict[str, Standing]:
    """Gives the standing of each open batch, by `OWNER/ID`."""
    by_path: defaultdict[str, dict[str, Entry]] = defaultdict(dict)
    for key, entry in store.under("open").items():
        path, _, name = key.rpartition("/")
        by_path[path][name] = entry
    return {path: Standing(entries) for path, entries in by_path.items()}


def progress_at(store: BatchStore, path: str, epoch: int) -> Progress:
    claim = store.load(f"open/{path}/claim-{epoch}", Claim) if epoch else None
    return claim.progress if claim else Progress()


def take(store: BatchStore, path: str, epoch: int) -> Progress | None:
    """Tries to make this claim, and gives what the one before it had reached."""
    progress = progress_at(store, path, epoch - 1)
    return progress if store.create(f"open/{path}/claim-{epoch}", pack(Claim(0, progress))) else None


def renew(store: BatchStore, path: str, epoch: int, claim: bytes) -> Standing | None:
    """Rewrites a claim. Gives nothing if it is no longer the one that counts."""
    standing = standing_of(store, path)
    if not standing.is_open or standing.epoch != epoch:
        return None
    store.put(f"open/{path}/claim-{epoch}", claim)
    return standing


def give_up(store: BatchStore, path: str, epoch: int) -> None:
    store.put(f"open/{path}/free-{epoch}", b"")
