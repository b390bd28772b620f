"""Takes out of a conversation the reasoning that its next server would refuse.

A provider seals its reasoning, and accepts no other. Engines make up a short signature, or give none, and
cannot read a seal. So the length of a signature tells which side has made it.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, Final

from capq.apis.neutral import Json

SHORTEST_SEAL: Final = 40  # Engines sign with a UUID, which has at most 36 characters.

_REASONING_KINDS: Final = ("thinking", "redacted_thinking", "reasoning")
_CHAT_FIELDS: Final = ("reasoning", "reasoning_content", "reasoning_details", "thinking_blocks")
_SEAL: Final = re.compile(rb'"signature"\s*:\s*"[^"]{%d}' % SHORTEST_SEAL)

IsForeign = Callable[[Json], bool]


def may_have_seal(body: bytes) -> bool:
    """Rules out most bodies without parsing them."""
    return b'"encrypted_content"' in body or b'"redacted_thinking"' in body or bool(_SEAL.search(body))


def is_sealed(block: Json) -> bool:
    signature = block.get("signature")
    is_signed = isinstance(signature, str) and len(signature) >= SHORTEST_SEAL
    return is_signed or bool(block.get("encrypted_content") or block.get("data"))


def is_from_engine(block: Json) -> bool:
    """Says whether an engine wrote a block. One with only an id names reasoning that a provider stores."""
    return not is_sealed(block) and (block["type"] == "thinking" or bool(block.get("content")))


def without_reasoning(request: Json, is_foreign: IsForeign | None) -> Json:
    """Gives a request of any API without its foreign reasoning. With None, all of it is foreign."""

    def kept(items: list[Any]) -> list[Any]:
        return [
            item
            for item in items
            if not (isinstance(item, dict) and item.get("type") in _REASONING_KINDS)
            or (is_foreign and not is_foreign(item))
        ]

    if isinstance(request.get("input"), list):
        return request | {"input": kept(request["input"])}
    if not isinstance(request.get("messages"), list):
        return request
    messages = []
    for message in request["messages"]:
        if isinstance(message, dict) and message.get("role") == "assistant":
            message = {key: value for key, value in message.items() if is_foreign or key not in _CHAT_FIELDS}
            if (blocks := message.get("content")) and isinstance(blocks, list):
                message["content"] = kept(blocks)
                if not (message["content"] or message.get("tool_calls")):
                    continue
        messages.append(message)
    return request | {"messages": messages}
