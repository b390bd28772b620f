"""Removes what has expired, and what a worker that died has left behind."""

from __future__ import annotations

from time import time

from capq.batches import claims
from capq.batches.layout import KEPT_S, Batch, File, Progress, age_s
from capq.batches.store import BatchStore

ABANDONED_S = 86400  # Far longer than an upload takes, or than hosts' clocks differ.


def tidy(store: BatchStore) -> None:
    files = store.under("files")
    for path in files:
        if (file := store.load(f"files/{path}", File)) and file.expires_at <= time():
            remove_file(store, path)
    # A batch is open before it has any work, so the order of these two listings matters.
    worked_on, standings = _paths_under(store, "work"), claims.standings(store)
    kept = set(files)
    for path, standing in standings.items():
        if not standing.is_open or (_age_s(path) > ABANDONED_S and not store.load(f"batches/{path}", Batch)):
            store.clear(f"open/{path}")
            continue
        worked_on.discard(path)
        if end := store.load(f"ends/{path}", Progress):  # Its files may have no records yet.
            owner = path.partition("/")[0]
            kept |= {f"{owner}/{each.id}" for each in (end.output_file, end.error_file) if each}
    for path in worked_on:
        store.clear(f"work/{path}")
    for path in _paths_under(store, "contents") - kept:
        if _age_s(path) > ABANDONED_S and store.get(f"files/{path}") is None:
            store.clear(f"contents/{path}")
    for path in store.under("ends"):
        if _age_s(path) > KEPT_S and path not in standings:
            store.delete(f"batches/{path}")
            store.delete(f"ends/{path}")


def remove_file(store: BatchStore, path: str) -> None:
    store.delete(f"files/{path}")
    store.clear(f"contents/{path}")


def _paths_under(store: BatchStore, folder: str) -> set[str]:
    return {"/".join(key.split("/")[:2]) for key in store.under(folder)}


def _age_s(path: str) -> float:
    return age_s(path.partition("/")[2])
