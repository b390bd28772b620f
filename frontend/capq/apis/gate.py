"""Keeps a generated stream at a point where it can go on elsewhere, or end in an error that its client sees.

The client gets whole events only. An event that opens or closes a part of the answer waits for the next
content, or for the last event of an answer that is whole. An event that tells of a failure waits too.
"""

from __future__ import annotations

from capq.apis.dialect import Dialect
from capq.apis.events import LineSplitter
from capq.apis.openai import is_usage_event
from capq.apis.readers import MAX_EVENT_BYTES, READ_BATCH_BYTES, EventReader


class Gate(EventReader):
    """A reader that withholds some events, and can note those that it passes."""

    def __init__(
        self, dialect: Dialect, splitter: LineSplitter, *, hides_usage: bool, expects_done: bool
    ) -> None:
        """With `expects_done`, a chat is whole only once `[DONE]` has come."""
        super().__init__(dialect, splitter)
        self.is_eager = False  # Each event is read as it comes, and none in a batch.
        self.is_open = False  # It has given up, and passes all that comes.
        self._hides_usage = hides_usage
        self._expects_done = expects_done
        # These only rule out: an event that has none can only be content. Decoded events decide the rest.
        self._marks: tuple[bytes, ...] = (
            b"error",
            *dialect.framing,
            *([b"prompt_tokens"] if hides_usage else ()),
        )
        self._separator = splitter.separator
        self._is_clear = False  # Nothing is withheld, so events that can only be content go straight through.
        self._withheld: list[tuple[bytes, bytes]] = []  # Each event, and its JSON.
        self._withheld_bytes = 0

    @property
    def is_mid_event(self) -> bool:
        return self.is_open and super().is_mid_event

    @property
    def may_be_no_events(self) -> bool:
        return super().is_mid_event and not self.answer.promises_end

    @property
    def has_verdict(self) -> bool:
        return self.has_content or self.is_whole or bool(self.answer.error_status)

    @property
    def is_cut(self) -> bool:
        return bool(self._withheld) or (super().is_cut and not self.is_whole)

    def relay(self, data: bytes) -> bytes:
        if (
            self._is_clear
            and data.endswith(self._separator)
            and not any(mark in data for mark in self._marks)
        ):
            self._unread += data
            if len(self._unread) > READ_BATCH_BYTES:
                self.catch_up()
            return data
        return super().relay(data) if self.is_open else self.feed(data, False)

    def feed(self, data: bytes, end: bool) -> bytes:
        if self.is_open:
            return super().feed(data, end)
        self.catch_up()
        splitter = self._splitter
        passed = b"".join([self._sift(block) for block in splitter.split(data)])
        if end:
            passed += self._sift_last(splitter.take_unfinished())
        elif self._withheld_bytes + len(splitter.unfinished) > MAX_EVENT_BYTES:
            return passed + self.open()
        self._is_clear = not (self._withheld or splitter.unfinished or self.is_eager)
        return passed

    def open(self) -> bytes:
        if self.is_open:
            return b""
        self.is_open, self._is_clear, self.passed = True, False, None
        return self._release() + self._splitter.unfinished

    def take_own_error(self) -> bytes:
        withheld, self._withheld, self._withheld_bytes = self._withheld, [], 0
        return b"".join(block for block, _ in withheld) if self.answer.tells_error else b""

    def _sift(self, block: bytes) -> bytes:
        """Reads one event, and gives all that the client may now have."""
        answer, contents_before = self.answer, self.answer.content_events
        answer.is_framing = False
        payload = self._read_event(block)
        if self._hides_usage and is_usage_event(payload):
            return b""
        is_first = not self._withheld
        self._withheld.append((block, payload))
        self._withheld_bytes += len(block)
        if answer.error_status:
            # In an opening, the leg judges it. Later, only a resume is worth keeping a plain error back for.
            may_pass = not self.has_content or (answer.tells_error and self.passed is None)
        elif answer.is_over:
            may_pass = self.is_whole = True
        else:
            may_pass = not answer.is_framing and (is_first or answer.content_events > contents_before)
        return self._release() if may_pass else b""

    def _sift_last(self, block: bytes) -> bytes:
        """Takes what is left at the end of the stream. It may be half an event, which no client must get."""
        answer = self.answer
        if block and self._is_event(block):
            answer.is_framing = False
            self._read_event(block)
            if block.startswith(b"event:"):  # An SDK drops an event that lacks its blank line.
                block = block.rstrip(b"\r\n") + self._separator
            self._withheld.append((block, b""))
        elif block and not answer.promises_end:
            self._withheld.append((block, b""))
        if answer.error_status:
            return b"" if self.has_content else self._release()
        self.is_whole = answer.is_over or (answer.has_ended and not self._expects_done)
        if self.is_whole or not answer.promises_end:
            return self._release()
        answer.has_ended = False
        return b""

    def _release(self) -> bytes:
        withheld, self._withheld, self._withheld_bytes = self._withheld, [], 0
        answer = self.answer
        self.has_content = self.has_content or (answer.content_events > 0 and not answer.error_status)
        if withheld:
            self.last_event = withheld[-1][1] or self.last_event
        if self.passed is not None:
            self.passed += [payload for _, payload in withheld if payload]
        return withheld[0][0] if len(withheld) == 1 else b"".join([block for block, _ in withheld])
