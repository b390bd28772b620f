"""One GET over plain HTTP, as nearly every probe is. It takes a third of the CPU that aiohttp does.

It connects as a frontend does. Each request has a new connection, since one that was kept would
still be answered by a server that accepts no more, and would hold a thread of a server such as llama.cpp.
"""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from typing import cast
from urllib.parse import quote, urlsplit

import httptools

from capq.net.addresses import DEFAULT_PORTS

MAX_ANSWER_BYTES = 16 << 20

_ALLOWED_IN_TARGET = "/%:@!$&'()*+,;=~?"


async def plain_get(url: str, path: str, headers: Mapping[str, str]) -> tuple[int, bytes] | None:
    """Gives the status and the body, or None without a whole answer. Raises OSError if it cannot connect."""
    parts, loop = urlsplit(url), asyncio.get_running_loop()
    fields = {"host": parts.netloc, "user-agent": "capq", "accept": "*/*", "accept-encoding": "identity"}
    fields |= {name.lower(): value for name, value in headers.items()} | {"connection": "close"}
    lines = [f"GET {quote(parts.path + path, _ALLOWED_IN_TARGET)} HTTP/1.1", *map(": ".join, fields.items())]
    reader = _Reader("\r\n".join([*lines, "", ""]).encode(), loop.create_future())
    host, port = parts.hostname or "", parts.port or DEFAULT_PORTS["http"]
    transport, _ = await loop.create_connection(lambda: reader, host, port)
    try:
        return await reader.answer
    finally:
        transport.abort()


class _Reader(asyncio.Protocol):
    """Sends a request, and collects its answer. The parser calls the methods that start with `on_`."""

    def __init__(self, request: bytes, answer: asyncio.Future[tuple[int, bytes] | None]) -> None:
        self.answer = answer
        self._request = request
        self._parser: httptools.HttpResponseParser | None = None
        self._status = self._received = 0
        self._body = bytearray()
        self._ends_with_connection = True

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._parser.set_dangerous_leniencies(lenient_optional_cr_before_lf=True)  # As aiohttp is.
        cast(asyncio.Transport, transport).write(self._request)

    def data_received(self, data: bytes) -> None:
        assert self._parser
        self._received += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._end(is_whole=False)
        if self._received >= MAX_ANSWER_BYTES:
            self._end(is_whole=True)

    def connection_lost(self, error: Exception | None) -> None:
        self._end(is_whole=self._ends_with_connection and error is None)
        self._parser = None  # It refers to this object, and a cycle would wait for the collector.

    def on_message_begin(self) -> None:
        self._status, self._ends_with_connection = 0, True

    def on_header(self, name: bytes, _: bytes) -> None:
        if name.lower() in (b"content-length", b"transfer-encoding"):
            self._ends_with_connection = False

    def on_headers_complete(self) -> None:
        assert self._parser
        self._status = self._parser.get_status_code()

    def on_body(self, data: bytes) -> None:
        self._body += data

    def on_message_complete(self) -> None:
        if self._status >= 200:  # The real answer follows an interim one.
            self._end(is_whole=True)

    def _end(self, *, is_whole: bool) -> None:
        if not self.answer.done():
            self.answer.set_result(
                (self._status, bytes(self._body)) if is_whole and self._status >= 200 else None
            )
