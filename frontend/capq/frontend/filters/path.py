"""Chains the filters that a request needs. Most need none.

    replica ──▶ reader or gate ──▶ (splice) ──▶ (translated) ──▶ held ──▶ keep-alive ──▶ CORS ──▶ client

The reader is a leg's own, and so is the splice of a leg that resumes a stream. A translation lasts from the
leg that begins the answer, and the rest as long as the request does.
"""

from __future__ import annotations

from enum import Enum, auto

from capq.admission.request import ClientRequest
from capq.apis.dialect import ERROR_BODIES, PLAIN, Dialect
from capq.apis.events import LineSplitter
from capq.apis.gate import Gate
from capq.apis.http import Head, without
from capq.apis.readers import Reader, reader_for
from capq.engines import PROVIDER
from capq.engines.engine import Engine
from capq.frontend.downstream.interface import Sink
from capq.frontend.filters.cors import Cors, Origins
from capq.frontend.filters.held import Holdable
from capq.frontend.filters.keep_alive import KeepAlive
from capq.frontend.telemetry.records import Record
from capq.protocol.messages import PoolRoute


class AnswerPath:
    """The filters of one request. An answer goes into `sink`."""

    keep_alive: KeepAlive | None = None
    holdable: Holdable | None = None

    def __init__(self, client: Sink, request: ClientRequest, origins: Origins) -> None:
        head = request.head
        self.sink = Cors(client, head, request.endpoint.path, origins) if b"origin" in head.fields else client

    def routed(self, request: ClientRequest, pool: PoolRoute, record: Record) -> None:
        """Adds the filters that depend on the request's API and its pool."""
        dialect, every_s = request.endpoint.dialect, pool.stream_keep_alive_s
        if every_s and request.streams and dialect.streams_sse:
            self.sink = self.keep_alive = KeepAlive(
                self.sink, dialect, record.request_id, every_s, record.started_at
            )
        if dialect.stores_answers:
            self.sink = self.holdable = Holdable(self.sink)


class Reading(Enum):
    """How closely a leg reads a stream."""

    ALONG = auto()  # Its bytes pass as they come.
    GATED = auto()  # Only whole events pass, and its end only if it is a true one.
    NOTED = auto()  # The same, and what has passed is noted, so that the stream can be resumed.
    SPLICED = auto()  # The same, and each event is read as it comes, since a splice acts on it.


def reader_of(
    head: Head,
    fields: dict[bytes, bytes],
    dialect: Dialect,
    engine: Engine,
    reading: Reading,
    hides_usage: bool,
) -> Reader:
    """Chooses the reader of a leg's answer. `fields` are the answer's headers."""
    if head.status >= 300:
        return reader_for(PLAIN if head.status < 400 else ERROR_BODIES, fields)
    if not hides_usage and (reading is Reading.ALONG or (head.sized and reading is not Reading.SPLICED)):
        return reader_for(dialect, fields)

    def gate(dialect: Dialect, splitter: LineSplitter) -> Gate:
        if head.sized:  # A gate may pass fewer bytes.
            head.headers, head.sized = without(head.headers, [b"content-length"]), False
        gate = Gate(dialect, splitter, hides_usage=hides_usage, expects_done=engine.sends_done)
        if reading is Reading.NOTED or reading is Reading.SPLICED:
            gate.passed, gate.is_eager = [], reading is Reading.SPLICED
        # No event may pass unread, since providers have been seen to send broken ones.
        if engine is PROVIDER:
            gate.is_eager = gate.answer.is_strict = True
        return gate

    return reader_for(dialect, fields, gate)
