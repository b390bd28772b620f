"""Answers the requests under /v1/files and /v1/batches."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Callable
from weakref import WeakValueDictionary

from capq.admission.admission import Admission
from capq.apis.errors import HttpError
from capq.apis.http import Head, json_answer
from capq.batches import asking, documents, parts
from capq.batches.documents import Document
from capq.batches.layout import File, path_of
from capq.batches.shelf import MAX_FILES, Shelf
from capq.batches.store import BatchStore, BatchStoreError
from capq.batches.threads import Threads
from capq.batches.upload import Upload, check_length
from capq.frontend.own_call import OwnCall

MAX_UPLOADS = 4  # Of one tenant in one worker. Each holds a part in memory, so further ones wait.
MAX_JSON_BYTES = 256 << 10
PIECE_BYTES = 1 << 20


class Api:
    def __init__(
        self, admission: Admission, store: BatchStore, mark: str, on_new_batch: Callable[[], None]
    ) -> None:
        self._admission = admission
        self._store = store
        self._mark = mark
        self._on_new_batch = on_new_batch
        self._threads = Threads(8)
        self._uploads: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()  # By tenant.

    async def serve(self, call: OwnCall) -> None:
        """Answers one request, from the shelf of its tenant. Raises HttpError and BatchStoreError."""
        request = call.request
        shelf = Shelf(self._store, self._mark, request.tenant.name, self._admission.settings.batches)
        if request.head.reads and request.endpoint.route == "/v1/files/{id}/content":
            await self._send_content(
                call, shelf, await self._threads.run(shelf.file, request.endpoint.stored_id)
            )
        else:
            call.answer(*json_answer(await self._document(call, shelf)))

    async def _document(self, call: OwnCall, shelf: Shelf) -> Document:
        request, run = call.request, self._threads.run
        name, query = request.endpoint.stored_id, asking.query_of(request)
        match b"GET" if request.head.reads else request.head.method, request.endpoint.route:
            case b"POST", "/v1/files":
                return documents.of_file(await self._upload(call, shelf))
            case b"GET", "/v1/files":
                paging = asking.paging(query, MAX_FILES, MAX_FILES)
                return await run(shelf.list_files, paging, query.get("purpose", ""))
            case b"GET", "/v1/files/{id}":
                return documents.of_file(await run(shelf.file, name))
            case b"DELETE", "/v1/files/{id}":
                return await run(shelf.delete_file, name)
            case b"POST", "/v1/batches":
                batch = asking.new_batch(request, await _small_body(call), self._mark)
                document = await run(shelf.add_batch, batch)
                self._on_new_batch()
                return document
            case b"GET", "/v1/batches":
                return await run(shelf.list_batches, asking.paging(query, 20, 100))
            case b"GET", "/v1/batches/{id}":
                return await run(shelf.batch, name)
            case b"POST", "/v1/batches/{id}/cancel":
                return await run(shelf.cancel, name)
        raise HttpError(405, "method_not_allowed", f"{request.endpoint.route} does not take this method")

    async def _upload(self, call: OwnCall, shelf: Shelf) -> File:
        check_length(call.request.head.length)
        async with self._uploads.setdefault(shelf.tenant, asyncio.Semaphore(MAX_UPLOADS)):
            upload = Upload(shelf, self._threads)
            # A thread cannot be stopped, so a part that is being written must land before it is discarded.
            taking = asyncio.ensure_future(upload.take(call))
            try:
                return await asyncio.shield(taking)
            except BaseException:
                self._admission.start_task(_discard(upload, taking))
                raise

    async def _send_content(self, call: OwnCall, shelf: Shelf, file: File) -> None:
        folder = f"contents/{path_of(shelf.tenant, file.id)}"
        head = Head(
            200, [(b"content-type", b"application/octet-stream"), (b"content-length", b"%d" % file.size)]
        )
        size = 0 if call.request.head.method == b"HEAD" else file.size
        pieces = (
            self._threads.run(parts.read, self._store, folder, start, min(size, start + PIECE_BYTES))
            for start in range(0, size, PIECE_BYTES)
        )
        await call.stream(head, pieces)


def mark_of_store(store: BatchStore) -> str:
    """Gives the store's mark, and makes it if the store is new. It blocks."""
    store.create("mark", secrets.token_hex(4).encode())
    if len(mark := store.get("mark") or b"") != 8:
        raise BatchStoreError("its object `mark` is damaged")
    return mark.decode()


async def _discard(upload: Upload, taking: asyncio.Future[File]) -> None:
    await asyncio.gather(taking, return_exceptions=True)
    await upload.discard()


async def _small_body(call: OwnCall) -> bytes:
    body = b""
    async for data in call.body():
        if len(body := body + data) > MAX_JSON_BYTES:
            raise HttpError(413, "body_size", f"this body may have at most {MAX_JSON_BYTES:,} bytes")
    return body
