"""Request bodies."""

import uuid

from testbed.canned import TEXT
from testbed.replica import MODEL

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"


def prose(size):
    """Text of that many bytes, which starts like no other."""
    word = f"{uuid.uuid4().hex[:11]} "
    return (word * (size // len(word) + 1))[:size]


def chat(text=None, **fields):
    """A one-turn chat. Without `text`, it shares no prefix with any other."""
    return {"model": MODEL, "messages": [{"role": "user", "content": text or prose(24)}], **fields}


class Conversation:
    """A chat that grows by one question and one answer with each turn."""

    def __init__(self, system=None, turn_size=4000):
        self.messages = [{"role": "system", "content": system}] if system else []
        self._turn_size = turn_size

    def next_turn(self, **fields):
        asked = [*self.messages, {"role": "user", "content": prose(self._turn_size)}]
        self.messages = [*asked, {"role": "assistant", "content": TEXT}]
        return {"model": MODEL, "messages": asked, **fields}
