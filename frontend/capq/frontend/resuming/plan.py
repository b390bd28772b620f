"""The three ways to resume a stream. Each is right by construction, and not by a list of known dangers."""

from __future__ import annotations

import math
from enum import Enum, auto

from msgspec import Struct

from capq.apis.neutral import Part, Piece


class CannotResume(Exception):
    """A stream cannot be resumed, or not on this replica. The message says why. Details follow `: `."""


class Way(Enum):
    # The text goes into the prompt. The engine's own tokens show that this is the old prompt and the text.
    CONTINUE = auto()
    # The client has only reasoning, so the whole answer of a new run may follow it.
    BEGIN_AGAIN = auto()
    # The request is deterministic. A new run must repeat all that the client has.
    REPLAY = auto()


class ResumePlan(Struct, frozen=True):
    """One try at resuming: the request to send, and what its answer must begin with."""

    way: Way
    body: bytes
    expected: tuple[Part | Piece, ...]  # The client has these already.
    prompt_tokens: int = 0  # Of the new prompt, where there is a proof.
    kept_tokens: int = 0  # Those of them that were output.
    tools: dict[str, Part] = {}  # See `Chat.tools`.
    attempt: int = 0  # The place of its seam among those to try.
    full_at_bytes: float = math.inf  # A shorter text cannot have reached the limit, as each token has a byte.
