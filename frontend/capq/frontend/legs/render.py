"""Writes what one leg sends, for one replica, from the request as its client sent it.

Renaming, salting, the handover and resuming all change a request here, or the version of it that versions.py
has made. `draft` is all that most legs need. The other steps may have to wait.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Final

from capq.admission import edits, naming
from capq.admission.admission import Admission
from capq.admission.bodies import LARGE_BODY_BYTES
from capq.admission.request import ClientRequest
from capq.admission.ticket import Ticket
from capq.apis.dialect import PLAIN
from capq.apis.editing import Edit, load_leniently
from capq.apis.errors import malformed
from capq.apis.http import Headers, without
from capq.apis.inflating import NOT_COMPRESSED, inflate
from capq.apis.openai import OPENAI
from capq.apis.outline import fill
from capq.apis.parsing import BodyQuery, summarize
from capq.frontend.filters.path import Reading
from capq.frontend.resuming.plan import ResumePlan, Way
from capq.frontend.resuming.proof import Witness
from capq.frontend.resuming.resumer import Resumer
from capq.frontend.telemetry.records import Record
from capq.frontend.upstream import providers
from capq.frontend.upstream.replicas import ReplicaClient
from capq.session.routes import RouteTable, Target

ENCODING_HEADERS: Final = (b"content-encoding", b"accept-encoding")


class Outgoing:
    """What a leg sends, and how it is to read the answer."""

    def __init__(
        self, request: ClientRequest, headers: Headers, reading: Reading, *, is_inference: bool
    ) -> None:
        self.head, self.headers, self.body = request.head, headers, request.body
        self.route, self.dialect = request.endpoint.route, request.endpoint.dialect
        self.reading = reading
        self.is_inference = is_inference
        # llama.cpp answers such a body with 500, which is then no failure of its own.
        self.is_malformed = not request.summary.is_well_formed and request.endpoint.generates
        self.is_translation = request.is_translation
        self.ends_by_token = request.summary.ends_by_token
        self.edit: Edit | None = None  # It has yet to be applied.
        self.hides_usage = False  # capq asks for the usage, and the client has not.
        self.data: bytes | None = None  # It is sent in place of the first `replaced_bytes` of the body.
        self.replaced_bytes = 0
        # If `data` is an outline, this gives its body.
        self.fill: Callable[[bytes], list[bytes]] | None = None

    def take_chunks(self) -> list[bytes]:
        """Gives what is to be sent of the body so far, and lets go of its own copy."""
        body, data, fill_gaps = self.body, self.data, self.fill
        if data is None:
            return body.chunks
        self.data = self.fill = None
        # The body may have been shed since the other leg of a handover was sent.
        rest = body.peek()[self.replaced_bytes :] if body.held_bytes > self.replaced_bytes else b""
        return [*(fill_gaps(data) if fill_gaps else [data]), rest]


def draft(
    routes: RouteTable,
    request: ClientRequest,
    ticket: Ticket,
    record: Record,
    target: Target,
    replica: ReplicaClient,
    rank: int | None,
) -> Outgoing:
    """Writes a fresh request. Its `edit` is left to `with_edit` if that is too slow for the event loop."""
    endpoint, body = request.endpoint, request.body
    edit, reading = edits.body_edit(routes, request, target, replica.info), Reading.ALONG
    # An unknown server's bytes pass as they come, unless a gate would let its stream be replayed.
    is_followed = ticket.is_known_route and (
        replica.engine.name or request.summary.may_be_deterministic or request.is_translation
    )
    if is_followed and request.streams and endpoint.dialect is not PLAIN:
        is_kept = body.is_complete and body.held_bytes < LARGE_BODY_BYTES
        reading = (
            Reading.NOTED
            if is_kept and not (target.pool.never_resumes or request.runs_in_background)
            else Reading.GATED
        )
    # A stored answer that had failed says nothing of the replica that hands it out.
    is_inference = ticket.is_known_route and not endpoint.stored_id
    headers = headers_for(ticket, record, replica, rank, target, request)
    outgoing = Outgoing(request, headers, reading, is_inference=is_inference)
    outgoing.edit, outgoing.hides_usage = edit, edit is not None and "stream_options" in edit.added
    if (place := request.name_place) and target.model != request.summary.model:
        outgoing.head, outgoing.headers = naming.renamed(
            place, target.model, request.head, outgoing.headers, edit
        )
    if replica.is_provider:
        query = outgoing.head.target[len(outgoing.head.path) :] if request.head.reads else b""
        path = providers.path_at(replica.info.url, endpoint.route, endpoint.stored_id)
        outgoing.head = outgoing.head.with_target(path + query)
    if edit and not request.encoding and body.is_small():
        _put(outgoing, summarize(body.peek(), BodyQuery(edit=edit)).edited, body.held_bytes)
    return outgoing


def headers_for(
    ticket: Ticket,
    record: Record,
    replica: ReplicaClient,
    rank: int | None = None,
    target: Target | None = None,
    version: ClientRequest | None = None,
) -> Headers:
    """Gives the headers of all that is sent to a replica on behalf of one request."""
    request, pool = version or ticket.request, (target or ticket.target).pool
    headers, names = edits.headers_for(pool, request), request.head.fields
    if added := ticket.router_headers:
        headers, names = without(headers, dict(added)) + added, names | dict(added)
    headers = replica.headers_for(headers, names, record.request_id, rank, pool)
    return headers if replica.is_provider else headers + record.headers_for_replica()


async def with_edit(admission: Admission, request: ClientRequest, outgoing: Outgoing) -> Outgoing:
    """Gives the request with its body in `data`, edited and not compressed. Raises HttpError."""
    if outgoing.data is None:
        body, encoding = request.body, request.known_encoding
        size = body.held_bytes
        if outgoing.edit or encoding or size >= LARGE_BODY_BYTES:
            chunks, query = body.chunks.copy(), BodyQuery(encoding=encoding, edit=outgoing.edit or Edit())
            summary = await admission.summarize_large(chunks, query)
            if summary.is_opaque:
                raise malformed("the body must be changed for its replica, and capq cannot read it")
            data, must_inflate = summary.edited, bool(summary.gaps) and encoding not in NOT_COMPRESSED
            body.make_room_for(summary.size if must_inflate else len(data))
            if must_inflate:
                chunks = await asyncio.to_thread(list, inflate(chunks))
            if summary.gaps:
                outgoing.fill = partial(fill, gaps=summary.gaps, chunks=chunks)
        else:
            data = body.peek()
        _put(outgoing, data, size)
        outgoing.headers = without(outgoing.headers, [b"content-encoding"])
    return outgoing


async def add_progress(outgoing: Outgoing, resumer: Resumer, replica: ReplicaClient) -> ResumePlan:
    """Turns a request into that for the rest of a stream that has begun. Raises CannotResume."""
    head, headers = outgoing.head, without(outgoing.headers, ENCODING_HEADERS)
    prefix = head.path.removesuffix(b"/").removesuffix(outgoing.route.encode())
    plan = await resumer.plan(outgoing.data or b"", Witness(replica, prefix, headers, resumer.pool))
    outgoing.headers, outgoing.data, outgoing.reading = headers, plan.body, Reading.SPLICED
    if plan.way is Way.CONTINUE:
        outgoing.route, outgoing.dialect = resumer.translation.chat_route, OPENAI
        target = prefix + outgoing.route.encode() + head.target[len(head.path) :]
        outgoing.head = head.with_target(target)
    return plan


async def has_route(outgoing: Outgoing, resumer: Resumer, replica: ReplicaClient) -> bool:
    """Tests with one token that a replica has an API which some lack. Raises CannotResume."""
    if outgoing.dialect is OPENAI or not (limit := resumer.translation.limit):
        return True
    prefix = outgoing.head.path.removesuffix(b"/").removesuffix(outgoing.route.encode())
    witness = Witness(replica, prefix, outgoing.headers, resumer.pool)
    question = load_leniently(outgoing.data or b"") | {limit: 1}
    return bool(await witness.count_prompt(outgoing.route, outgoing.dialect, question))


def for_prefill(request: ClientRequest, outgoing: Outgoing, headers: Headers) -> Outgoing:
    """Copies a decode replica's request for the replica that is to compute its prompt."""
    copy = Outgoing(
        request, without(headers, ENCODING_HEADERS), Reading.ALONG, is_inference=outgoing.is_inference
    )
    copy.body = outgoing.body
    copy.head, copy.route, copy.dialect = outgoing.head, outgoing.route, outgoing.dialect
    copy.data, copy.replaced_bytes, copy.fill = outgoing.data, outgoing.replaced_bytes, outgoing.fill
    return copy


def add_fields(outgoing: Outgoing, fields: dict[str, object]) -> None:
    """Sets the fields of a handover. None removes one."""
    added = {name: value for name, value in fields.items() if value is not None}
    edit = Edit(dropped=tuple(fields.keys() - added.keys()), added=added)
    if fields:
        outgoing.data = edit.apply(outgoing.data or b"")


def _put(outgoing: Outgoing, data: bytes, replaced_bytes: int) -> None:
    outgoing.data, outgoing.replaced_bytes, outgoing.edit = data, replaced_bytes, None
