"""One tenant's files and batches, as OpenAI's API shows them. Every call blocks, and may raise HttpError."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import cache
from itertools import islice
from time import time
from typing import NamedTuple

from capq.apis.errors import HttpError
from capq.batches import claims, documents
from capq.batches.documents import Document
from capq.batches.layout import Batch, File, Progress, mark_of, owner_of, pack, path_of
from capq.batches.store import BatchStore
from capq.batches.tidy import remove_file
from capq.config.frontend import Batches

MAX_FILES = 10_000
OTHER_STORE = (
    "it was made by a frontend with another store. Give all frontends the same `frontend.batches.store`,"
    " such as an s3:// URL"
)

log = logging.getLogger(__name__)


class Paging(NamedTuple):
    after: str
    limit: int
    is_oldest_first: bool


class Shelf:
    def __init__(self, store: BatchStore, mark: str, tenant: str, limits: Batches) -> None:
        self.store = store
        self.mark = mark
        self.tenant = tenant
        self._owner = owner_of(tenant)
        self._limits = limits

    def check_disk(self, size: int) -> None:
        """Raises unless the store can take so many more bytes."""
        self.store.keep_mark(self.mark)
        if not self.store.has_room(size):
            raise HttpError(507, "store_full", "the disk that holds files and batches is nearly full")

    def check_room(self, size: int) -> None:
        """Checks the tenant's limits too. Uploads that are under way count, and so do batches' results."""
        self.check_disk(size)
        parts, most = self.store.under(f"contents/{self._owner}"), self._limits.stored_size
        if sum(each.size for each in parts.values()) + size > most:
            cause = (
                f"the tenant's files would pass frontend.batches.stored_size, which is {most}; delete some"
            )
            raise HttpError(413, "stored_size", cause)
        if len(self.store.under(f"files/{self._owner}")) >= MAX_FILES:
            raise HttpError(413, "too_many_files", f"a tenant may have {MAX_FILES:,} files; delete some")

    def add_file(self, file: File) -> None:
        self.check_room(0)
        self.store.put(f"files/{path_of(self.tenant, file.id)}", pack(file))

    def file(self, name: str) -> File:
        if file := self._live_file(self._path(name, "file")):
            return file
        raise _not_found("file")

    def delete_file(self, name: str) -> Document:
        remove_file(self.store, path_of(self.tenant, self.file(name).id))
        return {"id": name, "object": "file", "deleted": True}

    def list_files(self, paging: Paging, purpose: str) -> Document:
        def show(path: str) -> Document | None:
            file = self._live_file(path)
            return documents.of_file(file) if file and purpose in ("", file.purpose) else None

        return self._page("files", paging, show)

    def add_batch(self, batch: Batch) -> Document:
        if self.file(batch.input_file_id).purpose != "batch":
            raise HttpError(400, "bad_request", "the input file's purpose must be `batch`")
        self.check_room(0)
        others, most = self.store.under(f"open/{self._owner}"), self._limits.open_batches
        if sum(key.endswith(f"/{claims.OPEN}") for key in others) >= most:
            cause = f"the tenant has as many open batches as frontend.batches.open_batches allows, {most}"
            raise HttpError(429, "open_batches", cause)
        # In this order, a crash leaves no batch that can be seen and is never run.
        self.store.put(f"open/{batch.path}/{claims.OPEN}", b"")
        self.store.put(f"batches/{batch.path}", pack(batch))
        return documents.of_batch(batch, Progress())

    def batch(self, name: str) -> Document:
        if document := self._show_batch(self._path(name, "batch")):
            return document
        raise _not_found("batch")

    def cancel(self, name: str) -> Document:
        if (status := self.batch(name)["status"]) in ("validating", "in_progress"):
            self.store.create(f"open/{path_of(self.tenant, name)}/{claims.CANCEL}", pack(int(time())))
        elif status not in ("cancelling", "cancelled"):
            raise HttpError(400, "not_cancellable", f"the batch cannot be cancelled, since it is {status}")
        return self.batch(name)

    def list_batches(self, paging: Paging) -> Document:
        return self._page("batches", paging, self._show_batch)

    def _path(self, name: str, kind: str) -> str:
        """Checks an id from a client, before it becomes part of a key."""
        if not (mark := mark_of(name)) or not name.startswith(kind):
            raise _not_found(kind)
        if mark != self.mark:
            _warn_of_other_store()
            raise HttpError(404, "other_store", f"this frontend does not have the {kind}: {OTHER_STORE}")
        return path_of(self.tenant, name)

    def _live_file(self, path: str) -> File | None:
        file = self.store.load(f"files/{path}", File)
        return file if file and file.expires_at > time() else None

    def _show_batch(self, path: str) -> Document | None:
        """Shows an end only once the batch is no longer open, since only then can its files be read."""
        if not (batch := self.store.load(f"batches/{path}", Batch)):
            return None
        standing = claims.standing_of(self.store, path)
        progress = claims.progress_at(self.store, path, standing.epoch)
        cancelled_at = self.store.load(f"open/{path}/{claims.CANCEL}", int) if standing.is_cancelled else None
        if self.store.get(f"open/{path}/{claims.OPEN}") is None:
            progress = self.store.load(f"ends/{path}", Progress) or progress
        elif cancelled_at:
            progress.status, progress.reached_at["cancelling"] = "cancelling", cancelled_at
        return documents.of_batch(batch, progress)

    def _page(self, folder: str, paging: Paging, show: Callable[[str], Document | None]) -> Document:
        names, after = list(self.store.under(f"{folder}/{self._owner}")), paging.after
        if paging.is_oldest_first:
            names = [name for name in names if name > after]
        else:
            names = [name for name in reversed(names) if not after or name < after]
        shown = filter(None, (show(f"{self._owner}/{name}") for name in names))
        return documents.of_page(list(islice(shown, paging.limit + 1)), paging.limit)


def _not_found(kind: str) -> HttpError:
    return HttpError(404, f"{kind}_not_found", f"there is no such {kind}")


@cache
def _warn_of_other_store() -> None:
    log.warning("A client has asked for a file or a batch that is not here: %s", OTHER_STORE)
