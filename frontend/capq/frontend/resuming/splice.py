"""Joins a new run to the answer that a client has, so that nothing is repeated or lost."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from capq.apis.http import Head, Headers
from capq.apis.neutral import CALL, REASONING, Close, End, Inexpressible, Json, NeutralEvent, Part, Piece
from capq.apis.readers import Reader
from capq.apis.translation.responses import custom_text
from capq.apis.translation.translation import MORE_THAN_TEXT, Writer, load_event
from capq.frontend.resuming.plan import CannotResume, ResumePlan, Way
from capq.protocol.messages import Usage


class Differs(CannotResume):
    """A new run has not repeated what the client has."""

    def __init__(self) -> None:
        super().__init__("a new run did not repeat what its client has")


class Splice:
    """The sink of a leg that resumes. It takes that leg's events from the reader, and not its bytes.

    It skips what the plan expects, and writes the rest in the client's API. If it cannot, it sets `miss`.
    """

    reader: Reader  # Set before `start`.

    def __init__(
        self,
        plan: ResumePlan,
        read: Callable[[Json], Iterator[NeutralEvent]],
        writer: Writer,
        model: str,
        send: Callable[[bytes, bool], None],
        on_miss: Callable[[], None],
    ) -> None:
        """`send` gives the client some events, and says whether they are the last."""
        self.plan = plan
        self.miss: Exception | None = None
        self.has_written = False
        self.usage: Usage | None = None  # Of the whole answer, once that has ended.
        self._read = read
        self._writer = writer
        self._model = model
        self._send = send
        self._on_miss = on_miss
        self._expected = deque(plan.expected)
        self._matched = 0  # How much of the first expected piece has come.
        self._skipped: list[Part | Piece] = []
        self._call: Part | None = None  # The new run's last tool call, in the words of the client's API.
        self._arguments = ""  # A chat's arguments wait for their end, since only then can they be unwrapped.
        self._end: End | None = None

    def start(self, head: Head) -> None:
        if self.reader.passed is None:
            self.miss = CannotResume(f"a replica gave no stream for the rest: its status was {head.status}")

    def data(self, data: bytes) -> None:
        self.end(data)
        if self.miss:
            self._on_miss()

    def end(self, data: bytes, trailers: Headers | None = None) -> None:
        """Leaves the answer's end to `finish`, since the leg may yet turn out to have failed."""
        if self.miss or not (payloads := self.reader.passed):
            return
        self.reader.passed = []
        try:
            for payload in payloads:
                if isinstance(payload, bytes) and payload != b"[DONE]":
                    self._take(load_event(payload))
        except (CannotResume, Inexpressible) as miss:
            self.miss = miss

    def abort(self) -> None:
        """Does nothing, since only a series aborts an answer, and it goes round its splice."""

    def finish(self, of_leg: Usage) -> bool:
        """Ends the client's answer if the new run has made it whole, and says whether it did."""
        plan = self.plan
        if self.miss:
            return False
        try:
            if not (self._end and self.reader.is_whole):
                raise CannotResume("a replica gave no whole answer for the rest")
            if plan.prompt_tokens and of_leg.prompt_tokens not in (0, plan.prompt_tokens):
                raise CannotResume("a replica ran another prompt than the one that it had shown")
            self._end_call()
            if self._expected:
                self._differ()
        except (CannotResume, Inexpressible) as miss:
            self.miss = miss
            return False
        prompt = max(0, (of_leg.prompt_tokens or plan.prompt_tokens) - plan.kept_tokens)
        self.usage = Usage(prompt, min(prompt, of_leg.cached_tokens), plan.kept_tokens + of_leg.output_tokens)
        self._send(self._writer.end(self._end, self.usage), True)
        return True

    def _take(self, document: Json) -> None:
        if self._model and model_in(document) not in ("", self._model):
            raise CannotResume("another model answered")
        for event in self._read(document):
            match event:
                case End():
                    self._end = event
                case Part(kind) if kind is CALL:
                    self._end_call()
                    own = self.plan.tools.get(event.name, event)
                    self._call = replace(
                        event, name=own.name, namespace=own.namespace, is_custom=own.is_custom
                    )
                    self._join(replace(self._call))
                case Piece(kind, text, key) if kind is CALL and text:
                    if not self._call or (None not in (key, self._call.key) and key != self._call.key):
                        raise Inexpressible(MORE_THAN_TEXT)  # Its calls come interleaved.
                    if self.plan.way is Way.CONTINUE:
                        self._arguments += text
                    else:
                        self._join(event)
                case Piece(kind, text) if text:
                    if kind is REASONING and self.plan.way is Way.CONTINUE and not self.has_written:
                        raise CannotResume("a parser took the rest of its text for reasoning")
                    self._end_call()
                    self._join(event)
                case Part() | Piece() | Close():
                    pass  # The writer opens and closes parts by what they hold.

    def _end_call(self) -> None:
        text, self._arguments = self._arguments, ""
        if self._call and self._call.is_custom:
            text = custom_text(text)
        if text:
            self._join(Piece(CALL, text))

    def _join(self, event: Part | Piece) -> None:
        if not self._expected:
            return self._write(event)
        self._skipped.append(event)
        try:
            rest = self._skip(event)
        except Differs:
            return self._differ()
        return self._write(rest) if rest else None

    def _skip(self, event: Part | Piece) -> Piece | None:
        """Takes an event off what is expected, and gives what is left of the event. Raises Differs."""
        expected = self._expected
        if isinstance(event, Part):
            old = expected.popleft()
            if not isinstance(old, Part) or (old.name, old.namespace) != (event.name, event.namespace):
                expected.appendleft(old)
                raise Differs
            return None
        text = event.text
        while text and expected:
            old = expected[0]
            wanted = old.text[self._matched : self._matched + len(text)] if isinstance(old, Piece) else None
            if wanted is None or old.kind is not event.kind or not text.startswith(wanted):
                raise Differs
            text, self._matched = text[len(wanted) :], self._matched + len(wanted)
            if self._matched == len(old.text):
                expected.popleft()
                self._matched = 0
        return replace(event, text=text) if text else None

    def _differ(self) -> None:
        """Gives all of a run that may differ, after the client's reasoning. Else it raises Differs."""
        if self.plan.way is not Way.BEGIN_AGAIN:
            raise Differs
        self._expected.clear()
        self._send(self._writer.close(), False)
        for event in self._skipped:
            self._write(event)

    def _write(self, event: Part | Piece) -> None:
        self.has_written = True
        self._send(self._writer.write(event), False)


def model_in(event: Json) -> str:
    """Gives the model that an event of any API names, if it names one."""
    match event:
        case {"model": str(name)} | {"message": {"model": str(name)}} | {"response": {"model": str(name)}}:
            return name
    return ""
