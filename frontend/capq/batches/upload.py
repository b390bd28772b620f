"""Takes a file from a multipart form into the store as it comes, no faster than the store takes it."""

from __future__ import annotations

from contextlib import suppress
from time import time

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from capq.apis.errors import HttpError, malformed
from capq.batches import asking
from capq.batches.layout import FILE, File, new_id, path_of
from capq.batches.parts import PART_BYTES, PartWriter
from capq.batches.shelf import Shelf
from capq.batches.store import BatchStoreError
from capq.batches.threads import Threads
from capq.frontend.own_call import OwnCall

MAX_FILE_BYTES = 200 << 20
MAX_OTHER_BYTES = 16 << 10  # Of the form's headers and its other fields.
MAX_FILENAME_LENGTH = 255
_FORM = "the body must be a whole multipart form, with one `file` and a `purpose`"


class Upload:
    def __init__(self, shelf: Shelf, threads: Threads) -> None:
        self._shelf = shelf
        self._threads = threads
        self._id = new_id(FILE, shelf.mark)
        self._folder = f"contents/{path_of(shelf.tenant, self._id)}"
        self._content = PartWriter(shelf.store, self._folder)
        self._filename: str | None = None
        self._fields: dict[str, str] = {}
        self._name = ""  # Of the form's present part.
        self._header_name = self._header_value = self._disposition = b""
        self._other_bytes = 0
        self._has_ended = False

    async def take(self, call: OwnCall) -> File:
        """Reads the form, and stores its file.

        Raises HttpError and BatchStoreError. After any failure, its caller must `discard` it.
        """
        head = call.request.head
        kind, options = parse_options_header(head.fields.get(b"content-type", b""))
        if kind != b"multipart/form-data" or not options.get(b"boundary"):
            raise malformed(_FORM)
        # `add_file` lists the tenant's files in any case. Only a long upload is worth a listing before it.
        is_short = head.length is not None and head.length < PART_BYTES
        check = self._shelf.check_disk if is_short else self._shelf.check_room
        await self._threads.run(check, head.length or 0)
        try:
            parser = self._parser(options[b"boundary"])
            async for data in call.body():
                parser.write(data)
                if self._content.has_whole_part:
                    await self._threads.run(self._content.write)
        except FormParserError:
            raise malformed(_FORM) from None
        if not self._has_ended or self._filename is None:
            raise malformed(_FORM)
        self._check_purpose()
        now, kept_s = int(time()), asking.kept_s(self._fields)
        file = File(self._id, self._content.size, self._filename, "batch", now, now + kept_s)
        await self._threads.run(self._content.close)
        await self._threads.run(self._shelf.add_file, file)
        return file

    async def discard(self) -> None:
        with suppress(BatchStoreError):  # Then `tidy` removes it.
            await self._threads.run(
                self._shelf.store.delete, f"files/{path_of(self._shelf.tenant, self._id)}"
            )
            await self._threads.run(self._shelf.store.clear, self._folder)

    def _check_purpose(self) -> None:
        if self._fields.get("purpose") != "batch":
            raise malformed("purpose must be `batch`, since capq keeps files only for batches")

    def _parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_header_field": self._on_header_name,
                "on_header_value": self._on_header_value,
                "on_header_end": self._on_header_end,
                "on_headers_finished": self._on_headers_finished,
                "on_part_data": self._on_data,
                "on_end": self._on_end,
            },
        )

    def _counted(self, data: bytes) -> bytes:
        self._other_bytes += len(data)
        if self._other_bytes > MAX_OTHER_BYTES:
            raise malformed(_FORM)
        return data

    def _on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += self._counted(data[start:end])

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += self._counted(data[start:end])

    def _on_header_end(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = self._header_value
        self._header_name = self._header_value = b""

    def _on_headers_finished(self) -> None:
        options, self._disposition = parse_options_header(self._disposition)[1], b""
        self._name = options.get(b"name", b"").decode(errors="replace")
        if not self._name or (self._name == "file" and self._filename is not None):
            raise malformed(_FORM)
        if self._name == "file":
            filename = options.get(b"filename", b"upload").decode(errors="replace")
            self._filename = filename[:MAX_FILENAME_LENGTH]
            if "purpose" in self._fields:
                self._check_purpose()

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self._name != "file":
            text = self._counted(data[start:end]).decode(errors="replace")
            self._fields[self._name] = self._fields.get(self._name, "") + text
        elif self._content.size + end - start > MAX_FILE_BYTES:
            raise _too_large()
        else:
            self._content.add(data[start:end])

    def _on_end(self) -> None:
        self._has_ended = True


def check_length(length: int | None) -> None:
    """Refuses by its Content-Length what cannot fit."""
    if length and length > MAX_FILE_BYTES + MAX_OTHER_BYTES:
        raise _too_large()


def _too_large() -> HttpError:
    return HttpError(413, "file_too_large", f"a file may have at most {MAX_FILE_BYTES >> 20} MiB; split it")
