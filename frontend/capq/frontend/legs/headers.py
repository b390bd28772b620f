"""The headers of all that is sent to a replica on behalf of one request."""

from __future__ import annotations

from capq.admission.ticket import Ticket
from capq.apis.http import Headers
from capq.frontend.telemetry.records import Record
from capq.frontend.upstream.replicas import ReplicaClient


def headers_for(replica: ReplicaClient, ticket: Ticket, record: Record, rank: int | None = None) -> Headers:
    headers = replica.headers_for(ticket.request, record.request_id, rank, ticket.pool)
    headers += record.headers_for_replica()
    return headers
