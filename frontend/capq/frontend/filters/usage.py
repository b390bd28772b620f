"""Shows a client only the usage that it has asked for."""

from __future__ import annotations

from capq.apis import events
from capq.apis.http import Head, Headers, without
from capq.apis.openai import is_usage_event
from capq.apis.readers import MAX_EVENT_BYTES
from capq.frontend.downstream.interface import Downstream
from capq.frontend.filters.filter import Filter


class UsageHider(Filter):
    """Leaves out the usage event of an OpenAI stream, which capq has asked for and its client has not."""

    def __init__(self, client: Downstream) -> None:
        super().__init__(client)
        self._is_stream = False
        self._unfinished = b""

    def send(self, head: Head | None, data: bytes, end: bool, trailers: Headers | None = None) -> None:
        if head and dict(head.headers).get(b"content-type", b"").startswith(b"text/event-stream"):
            self._is_stream, head = (
                True,
                Head(head.status, without(head.headers, [b"content-length"]), sized=False),
            )
        if self._is_stream and (
            self._unfinished or not data.endswith(b"\n\n") or data.find(b"prompt_tokens") >= 0
        ):
            whole, self._unfinished = events.split_whole(self._unfinished + data)
            data = b"".join(event for event in whole if not is_usage_event(event))
            if end or len(self._unfinished) > MAX_EVENT_BYTES:
                data, self._unfinished = data + self._unfinished, b""
        self._client.send(head, data, end, trailers)
