"""What it takes to continue an answer, in any API."""

from __future__ import annotations

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, ClassVar

from capq.apis.dialect import Transcript
from capq.apis.editing import load_leniently
from capq.apis.events import SseSplitter
from capq.engines.engine import UNEXPECTED_ANSWER
from capq.protocol.messages import NO_USAGE, Usage

Json = dict[str, Any]

LIMITS = ("max_completion_tokens", "max_tokens", "n_predict")
SAMPLING = (
    *("model", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "ignore_eos", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "parallel_tool_calls"),
    *("cache_salt", "priority", "chat_template_kwargs"),
)
"""Fields that mean the same in every API that has them."""

_GUIDED = "its output is guided"
_MORE_THAN_TEXT = "it asks for more than text"
_SEVERAL_CHOICES = "it asks for several choices"
_OBSTACLES = {
    _GUIDED: (
        *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
        *("structural_tag", "grammar", "json_schema", "regex", "ebnf", "function_call", "bad_words"),
    ),
    _MORE_THAN_TEXT: (
        *("logprobs", "top_logprobs", "n_probs", "return_token_ids", "return_tokens", "echo", "audio"),
    ),
    "its prompt cannot be extended": ("suffix", "prompt_embeds", "truncate_prompt_tokens", "input_ids"),
    _SEVERAL_CHOICES: ("use_beam_search",),
    "its text may end inside a token, or a stop may span the cut": ("stop", "stop_regex"),
    "its penalties count only new output": ("frequency_penalty", "presence_penalty"),
    "a parser may take the rest of its text for a tool call": ("tools",),
}


class CannotResume(Exception):
    """A stream cannot be continued. The message says why."""


@dataclass
class ToolCall:
    id: str = ""
    name: str = ""
    arguments: str = ""


@dataclass
class Ending:
    """How the whole answer ends, in the words of OpenAI's chat."""

    finish_reason: str = ""
    stop_string: str | None = None
    tool_calls: dict[int, ToolCall] = field(default_factory=dict)
    usage: Usage = NO_USAGE


class Continuation(ABC):
    """Writes the request that continues one answer, and the events that give its client the rest."""

    closing: ClassVar[re.Pattern[bytes]]
    """Matches the first event that follows the text. It may match others too."""
    route: ClassVar[str] = "/v1/chat/completions"

    def __init__(self, body: bytes, opening: bytes, transcript: Transcript) -> None:
        """Takes the client's request and the start of its stream. Raises CannotResume."""
        self._transcript = transcript
        try:
            self._read_opening([json.loads(data) for _, data in SseSplitter().feed(opening)])
            self._request = self._translate(load_leniently(body))
            stops = self._request.get("stop") or []
            self.stop_strings = [str(each) for each in ([stops] if type(stops) is str else stops)]
            _check(self._request)
            self._extended("text")  # A trial, so that a prompt that cannot be extended is refused now.
        except UNEXPECTED_ANSWER:
            raise CannotResume("its request or its first events have an unknown shape") from None

    @property
    def model(self) -> Any:
        return self._request.get("model")

    def request(self, text: str, tokens: int, default_limit: int | None) -> tuple[bytes, bool]:
        """Writes the request for what follows `text`, and says whether `tokens` has reached the limit."""
        request: Json = (
            self._request | self._extended(text) | {"stream": True, "stream_options": {"include_usage": True}}
        )
        limits = {key: limit for key in LIMITS if type(limit := request.get(key)) is int and limit > 0}
        if default_limit and request.keys().isdisjoint(LIMITS):
            limits = {"max_tokens": default_limit}
        is_at_limit = bool(limits) and next(iter(limits.values())) <= tokens
        request |= {key: max(1, limit - tokens) for key, limit in limits.items()}
        if type(request.get("min_tokens")) is int:
            request["min_tokens"] = max(0, request["min_tokens"] - tokens)
        return json.dumps(request).encode(), is_at_limit

    def prompts(self, text: str) -> tuple[Json, Json]:
        """Gives the request as it was, and with the text at the end of its prompt."""
        return self._request, self._request | self._extended(text)

    @abstractmethod
    def text_event(self, text: str) -> bytes: ...

    @abstractmethod
    def last_events(self, ending: Ending) -> bytes: ...

    @abstractmethod
    def _read_opening(self, events: list[Json]) -> None:
        """Takes the ids that later events must repeat."""

    @abstractmethod
    def _translate(self, request: Json) -> Json:
        """Gives the request as one for `route`."""

    def _extended(self, text: str) -> Json:
        """Gives the fields that put the text at the end of the prompt."""
        messages = list(self._request["messages"])
        if messages[-1]["role"] == "assistant":
            if self._request.get("continue_final_message") is not True:
                raise CannotResume("its last message is the assistant's")
            messages[-1] = messages[-1] | {"content": messages[-1]["content"] + text}
        elif not text:
            return {}
        else:
            messages.append({"role": "assistant", "content": text})
        return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}


def shared_fields(request: Json, others: Collection[str]) -> Json:
    """Copies the fields of `SAMPLING`. Raises CannotResume for one that is neither there nor in `others`."""
    if any(value for key, value in request.items() if key not in SAMPLING and key not in others):
        raise CannotResume("its request has a field that a chat lacks")
    return {key: request[key] for key in SAMPLING if request.get(key) is not None}


def text_content(content: Any, kinds: Collection[str]) -> Any:
    """Gives a message's content as a chat has it. Raises CannotResume if that is more than text."""
    if type(content) is str:
        return content
    if any(part["type"] not in kinds for part in content):
        raise CannotResume("its prompt has more than text and tool calls")
    parts = [{"type": "text", "text": part["text"]} for part in content]
    return parts[0]["text"] if len(parts) == 1 else parts or ""


def chat_tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def sse(document: Json, *, is_named: bool = False) -> bytes:
    name = f"event: {document['type']}\n" if is_named else ""
    return f"{name}data: {json.dumps(document, separators=(',', ':'))}\n\n".encode()


def _check(request: Json) -> None:
    """Raises CannotResume unless a fresh start from the text gives what one run could have given."""
    for obstacle, keys in _OBSTACLES.items():
        if any(map(request.get, keys)):
            raise CannotResume(obstacle)
    if (request.get("response_format") or {}).get("type", "text") != "text":
        raise CannotResume(_GUIDED)
    if request.get("tool_choice") not in (None, "auto", "none"):
        raise CannotResume(_GUIDED)
    if any(type(request.get(key)) is int for key in ("logprobs", "prompt_logprobs")):
        raise CannotResume(_MORE_THAN_TEXT)
    if any(request.get(key) not in (None, 1) for key in ("n", "best_of")):
        raise CannotResume(_SEVERAL_CHOICES)
    if request.get("include_reasoning") is False:
        raise CannotResume("its reasoning is hidden")
    if request.get("seed") not in (None, -1) and request.get("temperature") != 0:
        raise CannotResume("it is a seeded sample")
