"""Reads the bytes that a client got, as strictly as any SDK, and checks their form on the way.

It shares nothing with capq's own readers, so that a mistake there cannot hide here.
"""

from dataclasses import dataclass, field

from msgspec import DecodeError
from msgspec.json import decode, encode

from testbed.author.orders import CHAT, COMPLETIONS, MESSAGES, OLLAMA_CHAT, OLLAMA_GENERATE, RESPONSES


class Malformed(Exception):
    """The bytes break a rule of their API, in a way that need not make an SDK raise."""


@dataclass
class Answer:
    """What a client has. Unless it is whole or has an error, it stops short and says nothing of that."""

    id: str | None = None
    model: str | None = None
    reasoning: str = ""
    text: str = ""
    calls: list = field(default_factory=list)  # Each is (name, arguments).
    finish: str = ""  # In the words of OpenAI's chat.
    stop_string: str | None = None  # Only Messages must tell it.
    usage: tuple | None = None  # The tokens of the prompt and of the output.
    last_event: str = ""  # Of a response.
    is_whole: bool = False
    error: str = ""  # The message of an error event.
    is_garbled: bool = False  # It had half an event, on which an SDK raises an error of its own.

    @property
    def has_content(self):
        return bool(self.reasoning or self.text or self.calls)


def read_answer(route, body, *, is_stream):
    """Reads the body of an answer with status 200, or as much of a stream as has come. Raises Malformed."""
    reader = _READERS[route]()
    answer = reader.answer
    try:
        if not is_stream:
            reader.whole(decode(body))
            answer.is_whole = True
            return answer
        for name, data in reader.split(body):
            was_whole = answer.is_whole
            reader.take(name, data)
            if answer.error:
                answer.is_whole = False
                break
            _require(not was_whole, f"{data[:80]} follows the last event")
    except (DecodeError, LookupError, TypeError, AttributeError) as error:
        raise Malformed(f"it has the wrong shape: {error!r}") from error
    return answer


def _require(condition, complaint):
    if not condition:
        raise Malformed(complaint)


class _Reader:
    def __init__(self):
        self.answer = Answer()

    def split(self, body):
        """Yields the name and the data of each whole event."""
        for event in body.split(b"\n\n")[:-1]:
            fields = [line.partition(b":") for line in event.split(b"\n")]
            data = [value.removeprefix(b" ") for key, _, value in fields if key == b"data"]
            names = [value.strip().decode() for key, _, value in fields if key == b"event"]
            if data:
                yield names[-1] if names else "", b"\n".join(data)

    def take(self, name, data):
        try:
            event = decode(data)
        except (DecodeError, UnicodeDecodeError):
            self.answer.is_garbled = True
            return
        if error := self.error_in(name, event):
            self.answer.error = str(error)
        elif not self.answer.is_garbled:
            self.event(name, event)

    def error_in(self, name, event):
        return event.get("error")

    def same(self, name, value):
        """Notes a value that must not change in the course of an answer."""
        known = getattr(self.answer, name)
        _require(known in (None, value), f"its {name} changes from {known!r} to {value!r}")
        setattr(self.answer, name, value)

    def add(self, reasoning=None, text=None):
        answer = self.answer
        _require(not (answer.finish and (reasoning or text)), "content follows the finish")
        _require(not (reasoning and (answer.text or answer.calls)), "reasoning follows the text")
        answer.reasoning += reasoning or ""
        answer.text += text or ""

    def add_arguments(self, text):
        name, arguments = self.answer.calls[-1]
        self.answer.calls[-1] = name, arguments + text


class _ChoicesReader(_Reader):
    """Reads chats and completions."""

    def __init__(self):
        super().__init__()
        self._has_role = False
        self._call_ids = []

    def split(self, body):
        """An SDK needs nothing of the last event, so that may lack its blank line."""
        return super().split(body + b"\n\n" if body.rstrip().endswith(b"data: [DONE]") else body)

    def take(self, name, data):
        if data != b"[DONE]":
            return super().take(name, data)
        _require(self.answer.finish or self.answer.is_garbled, "it is done without a finish")
        self.answer.is_whole = not self.answer.is_garbled
        return None

    def event(self, name, chunk):
        self.same("id", chunk["id"])
        self.same("model", chunk["model"])
        _require(len(chunk["choices"]) <= 1, "it has several choices")
        for choice in chunk["choices"]:
            _require(choice["index"] == 0 and not self.answer.finish, "a choice follows the finish")
            self._content(choice)
            if reason := choice.get("finish_reason"):
                self.answer.finish = reason
        if usage := chunk.get("usage"):
            _require(self.answer.finish and not self.answer.usage, "its usage comes early, or twice")
            prompt, output = self.answer.usage = usage["prompt_tokens"], usage["completion_tokens"]
            _require(usage["total_tokens"] == prompt + output, "its usage does not add up")

    def whole(self, document):
        self.event("", document)

    def _content(self, choice):
        delta = choice["message"] if "message" in choice else choice["delta"]
        # OpenAI's SDK joins the strings of all deltas, so a second role would give "assistantassistant".
        _require(not (self._has_role and delta.get("role")), "it has a second role")
        self._has_role |= bool(delta.get("role"))
        self.add(delta.get("reasoning") or delta.get("reasoning_content"), delta.get("content"))
        for number, call in enumerate(delta.get("tool_calls") or ()):
            index, function = call.get("index", number), call["function"]
            if index == len(self._call_ids):
                _require(call["id"] and function["name"], "a call lacks its id or its name")
                self._call_ids.append(call["id"])
                self.answer.calls.append((function["name"], ""))
            else:
                is_last = index == len(self._call_ids) - 1
                _require(is_last and not (call.get("id") or function.get("name")), "a call starts again")
            self.add_arguments(function.get("arguments") or "")


class _CompletionReader(_ChoicesReader):
    def _content(self, choice):
        self.add(text=choice["text"])


_FINISHES = {"end_turn": "stop", "stop_sequence": "stop", "max_tokens": "length", "tool_use": "tool_calls"}
_DELTAS = {"thinking": ("thinking", "signature"), "text": ("text",), "tool_use": ("input_json",)}


class _MessagesReader(_Reader):
    def __init__(self):
        super().__init__()
        self._blocks = 0
        self._open = None

    def error_in(self, name, event):
        return name == "error" and event["error"]

    def event(self, name, event):
        answer, kind = self.answer, event["type"]
        _require(name == kind, f"an event named {name!r} has the type {kind!r}")
        if kind == "ping":
            return
        _require((kind == "message_start") == (answer.id is None), f"{kind} is out of order")
        _require((kind == "message_stop") == bool(answer.finish), f"{kind} is out of order")
        is_in_block = kind in ("content_block_delta", "content_block_stop")
        _require(is_in_block == bool(self._open), f"{kind} is out of order")
        if kind.startswith("content_block"):
            _require(event["index"] == self._blocks, f"{kind} has the index {event['index']}")
        if kind == "message_start":
            self._start(event["message"])
        elif kind == "content_block_start":
            self._open = event["content_block"]["type"]
            self._block(event["content_block"], "")
        elif kind == "content_block_delta":
            self._delta(event["delta"])
        elif kind == "content_block_stop":
            self._open, self._blocks = None, self._blocks + 1
        elif kind == "message_delta":
            self._end(event["delta"], event["usage"])
        else:
            answer.is_whole = kind == "message_stop"

    def whole(self, message):
        self._start(message)
        for block in message["content"]:
            self._block(block, encode(block.get("input")).decode())
        self._end(message, message["usage"])

    def _start(self, message):
        self.answer.id, self.answer.model = message["id"], message["model"]
        self.answer.usage = _prompt_tokens(message["usage"]), 0

    def _block(self, block, arguments):
        self.add(block.get("thinking"), block.get("text"))
        if block["type"] == "tool_use":
            _require(block["id"], "a call lacks its id")
            self.answer.calls.append((block["name"], arguments))

    def _delta(self, delta):
        kind = delta["type"].removesuffix("_delta")
        _require(kind in _DELTAS[self._open], f"a block of {self._open} has a delta of {kind}")
        if kind == "input_json":
            self.add_arguments(delta["partial_json"])
        elif kind != "signature":
            self.add(**{"text" if kind == "text" else "reasoning": delta[kind]})

    def _end(self, ending, usage):
        answer, reason = self.answer, ending.get("stop_reason")
        answer.finish, answer.stop_string = _FINISHES.get(reason, "abort"), ending.get("stop_sequence")
        _require(reason != "stop_sequence" or answer.stop_string, "it does not name its stop sequence")
        prompt = answer.usage[0] if usage.get("input_tokens") is None else _prompt_tokens(usage)
        answer.usage = prompt, usage["output_tokens"]


def _prompt_tokens(usage):
    return (usage.get("input_tokens") or 0) + (usage.get("cache_read_input_tokens") or 0)


_ITEM_OF = {
    "output_text": "message",
    "reasoning_text": "reasoning",
    "function_call_arguments": "function_call",
}


class _ResponsesReader(_Reader):
    def __init__(self):
        super().__init__()
        self._number = None
        self._done = []  # The id, the type and the text of each item that has been closed.
        self._item, self._text, self._has_part = None, "", False

    def error_in(self, name, event):
        if event.get("type") == "response.failed":
            return event["response"]["error"]
        return event.get("error")

    def event(self, name, event):
        kind = event["type"].removeprefix("response.")
        _require(name == event["type"], f"an event named {name!r} has the type {event['type']!r}")
        _require((kind == "created") == (self.answer.id is None), f"{kind} is out of order")
        self._count(kind, event.get("sequence_number"))
        if "response" in event:
            self._response(kind, event["response"])
            return
        _require((kind == "output_item.added") == (self._item is None), f"{kind} is out of order")
        _require(event.get("output_index", len(self._done)) == len(self._done), f"{kind} has a wrong index")
        if kind == "output_item.added":
            self._item, self._text = event["item"], ""
            _require(all(each[0] != self._item["id"] for each in self._done), "two items have one id")
            self._open(self._item)
        elif kind == "output_item.done":
            closed = self._item["id"], self._item["type"], self._text
            _require(_summary(event["item"]) == closed and not self._has_part, f"{kind} tells another item")
            self._done.append(closed)
            self._item = None
        else:
            _require(event["item_id"] == self._item["id"], f"{kind} names another item")
            self._in_item(*kind.split("."), event)

    def whole(self, response):
        self.same("id", response["id"])
        for item in response["output"]:
            self._open(item)
            self._grow(item["type"], _summary(item)[2])
        self._end(response)

    def _count(self, kind, number):
        expected = number if kind == "created" else None if self._number is None else self._number + 1
        _require(number == expected, f"{kind} has the number {number}, not {expected}")
        self._number = number

    def _response(self, kind, response):
        self.same("id", response["id"])
        if kind in ("completed", "incomplete"):
            _require(self._item is None, "it ends with an item open")
            _require(list(map(_summary, response["output"])) == self._done, "its end tells other items")
            self._end(response)
            self.answer.last_event, self.answer.is_whole = kind, True
        else:
            _require(not (self._done or self._item), f"{kind} is out of order")

    def _in_item(self, subject, stage, event):
        if subject == "content_part":
            _require(self._has_part == (stage == "done"), f"content_part.{stage} is out of order")
            _require(event["part"]["text"] == self._text, f"content_part.{stage} tells another text")
            self._has_part = stage == "added"
            return
        kind = self._item["type"]
        _require(_ITEM_OF[subject] == kind, f"an item of {kind} has {subject}")
        _require(self._has_part or kind == "function_call", f"{subject} has no part")
        if stage == "delta":
            self._text += event["delta"]
            self._grow(kind, event["delta"])
        else:
            told = event["arguments" if kind == "function_call" else "text"]
            _require(told == self._text, f"{subject}.done tells another text")

    def _open(self, item):
        if item["type"] == "function_call":
            _require(item["call_id"], "a call lacks its id")
            self.answer.calls.append((item["name"], ""))

    def _grow(self, kind, text):
        if kind == "function_call":
            self.add_arguments(text)
        else:
            self.add(**{"text" if kind == "message" else "reasoning": text})

    def _end(self, response):
        answer, usage = self.answer, response["usage"]
        finished = "tool_calls" if answer.calls else "stop"
        answer.finish = {"completed": finished, "incomplete": "length"}.get(response["status"], "abort")
        answer.model, answer.usage = response.get("model"), (usage["input_tokens"], usage["output_tokens"])
        _require(usage["total_tokens"] == sum(answer.usage), "its usage does not add up")


def _summary(item):
    text = item["arguments"] if "arguments" in item else "".join(part["text"] for part in item["content"])
    return item["id"], item["type"], text


class _OllamaReader(_Reader):
    def split(self, body):
        """An SDK also reads a last line that lacks only its line break."""
        *lines, last = body.split(b"\n")
        is_last_whole = b'"done":true' in last and last.endswith(b"}") and b"eval_count" in last
        return [("", line) for line in [*lines, last * is_last_whole] if line]

    def event(self, name, line):
        answer = self.answer
        self.same("model", line["model"])
        message = line.get("message") or line | {"content": line["response"]}
        self.add(message.get("thinking"), message["content"])
        for call in message.get("tool_calls") or ():
            answer.calls.append((call["function"]["name"], encode(call["function"]["arguments"]).decode()))
        if line["done"]:
            is_call = answer.calls and line["done_reason"] == "stop"
            answer.finish, answer.is_whole = "tool_calls" if is_call else line["done_reason"], True
            answer.usage = line["prompt_eval_count"], line["eval_count"]

    def whole(self, line):
        self.event("", line)


_READERS = {
    CHAT: _ChoicesReader,
    COMPLETIONS: _CompletionReader,
    MESSAGES: _MessagesReader,
    RESPONSES: _ResponsesReader,
    OLLAMA_CHAT: _OllamaReader,
    OLLAMA_GENERATE: _OllamaReader,
}
