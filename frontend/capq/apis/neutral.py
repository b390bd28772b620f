"""An answer in no API's words: a row of parts, each of which comes in pieces, and then an end."""

from __future__ import annotations

from enum import Enum, auto
from typing import Any

from msgspec import Struct

Json = dict[str, Any]


class Inexpressible(Exception):
    """A request or an answer has something that the neutral model lacks. The message says what."""

    def __init__(self, message: str = "", *, field: str = "", kind: str = "") -> None:
        super().__init__(message or f"its prompt has what a chat lacks: {kind or field}")
        self.field, self.kind = field, kind  # Where a request has it, and its `type`.

    @property
    def subject(self) -> str:
        return f"`{self.field or 'the request'}`" + (f" ({self.kind})" if self.kind else "")


class Kind(Enum):
    REASONING = auto()
    TEXT = auto()
    CALL = auto()  # Of a tool. Its text is the arguments.


REASONING, TEXT, CALL = Kind


class Part(Struct, gc=False):
    """One block of an answer. As an event, it says that the block begins."""

    kind: Kind
    key: object = None  # What its API's events call it: an index or an id.
    call_id: str = ""
    name: str = ""  # The tool's. For reasoning in a chat, the fields that carry it.
    namespace: str = ""
    is_custom: bool = False  # Its tool takes free text, and not JSON.
    text: bytearray = bytearray()  # In UTF-8.
    is_open: bool = True


class Piece(Struct, gc=False):
    """More text for the last part. It begins a part if that one is of another kind."""

    kind: Kind
    text: str
    key: object = None
    name: str = ""


class Close(Struct, gc=False):
    key: object


class End(Struct, gc=False):
    """Why the model stopped."""

    reason: str  # A chat's `finish_reason`.
    stop_string: str | None = None
    fields: Json = {}  # What else its API says at the end.


NeutralEvent = Part | Piece | Close | End


class Transcript:
    """All of an answer that its client has."""

    def __init__(self) -> None:
        self.first_event = b""  # Its JSON, which has what later events repeat.
        self.parts: list[Part] = []

    @property
    def size(self) -> int:
        return len(self.first_event) + sum(len(part.text) for part in self.parts)

    def text_of(self, kind: Kind) -> str:
        return "".join(part.text.decode() for part in self.parts if part.kind is kind)

    def open_part(self, kind: Kind) -> Part | None:
        """Gives the part that a piece of this kind belongs to, unless that piece begins one."""
        last = self.parts[-1] if self.parts else None
        return last if last and last.is_open and last.kind is kind else None

    def add(self, event: NeutralEvent) -> None:
        match event:
            case Part():
                self.parts.append(event)
            case Piece(kind, text, _, name) if text:
                if not (part := self.open_part(kind)):
                    self.parts.append(part := Part(kind, name=name))
                part.text += text.encode()
            case Close(key):
                for part in self.parts:
                    part.is_open &= part.key != key
