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

    def send_event(self, data: bytes) -> None:
        if self._may_hold_usage(data):
            self.send(None, data, False)
        else:
            self._client.send_event(data)

    def send(self, head: Head | None, data: bytes, end: bool, trailers: Headers | None = None) -> None:
        if head and dict(head.headers).get(b"content-type", b"").startswith(b"text/event-stream"):
            self._is_stream, head = (
                True,
                Head(head.status, without(head.headers, [b"content-length"]), sized=False),
            )
        if self._may_hold_usage(data):
            whole, self._unfinished = events.split_whole(self._unfinished + data)
            data = b"".join(event for event in whole if not is_usage_event(event))
            if end or len(self._unfinished) > MAX_EVENT_BYTES:
                data, self._unfinished = data + self._unfinished, b""
        self._client.send(head, data, end, trailers)

    def _may_hold_usage(self, data: bytes) -> bool:
        is_whole = not self._unfinished and data[-2:] == b"\n\n"
        return self._is_stream and (not is_whole or data.find(b"prompt_tokens") >= 0)
