"""A request as its client sent it. Each leg is written from this, and none changes it."""

from __future__ import annotations

from typing import Final, NamedTuple

from capq.admission import keys
from capq.admission.bodies import RequestBody
from capq.apis.endpoints import Endpoint
from capq.apis.http import Request
from capq.apis.inflating import ENCODINGS
from capq.apis.parsing import BodySummary

UNREAD: Final = BodySummary()


class NamePlace(NamedTuple):
    """Where a request names its model, if not in its body's `model`. With neither, it is in the query."""

    field: str = ""
    header: bytes = b""
    base: str = ""  # If that is an adapter, the model that the body names too.


class ClientRequest:
    """A request's head and body, and what its intake has found out about them."""

    def __init__(self, head: Request, endpoint: Endpoint, body: RequestBody, request_id: str) -> None:
        self.head = head
        self.body = body
        self.id = request_id
        self.endpoint = endpoint  # It is refined once the engines behind its path are known.
        self.tenant = keys.ANYONE
        self.key_id = ""
        self.headers = head.headers  # Those that may be passed on, which a tenant's key may not.
        self.summary = UNREAD
        self.name_place: NamePlace | None = None
        self.runs_in_background = False  # Its replica would go on without its client.
        self.is_translation = False  # capq has written it, as a chat, from a request in another API.

    @property
    def streams(self) -> bool:
        """Whether it asks for generated output as a stream."""
        stream = self.summary.stream
        return self.endpoint.generates and (
            self.endpoint.dialect.streams_by_default if stream is None else stream
        )

    @property
    def encoding(self) -> bytes:
        return self.head.fields.get(b"content-encoding", b"").lower()

    @property
    def known_encoding(self) -> bytes:
        """Engines ignore an encoding that capq does not know, so they would take a plain body that has it."""
        return encoding if (encoding := self.encoding) in ENCODINGS else b""
