"""The structs into which answers and their events are decoded. Compiling would erase their fields' types."""

from __future__ import annotations

from typing import Any, Generic, Literal, TypeVar

from msgspec import UNSET, Struct, UnsetType, defstruct
from msgspec.json import Decoder

from capq.apis.answer import Answer


class TokenDetails(Struct, gc=False):
    cached_tokens: int | None = None
    tool_output_tokens: int | None = None  # Only vLLM has this one.


class Counts(Struct, gc=False):
    """A `usage` object, in any API's spelling."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: TokenDetails | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: TokenDetails | None = None
    output_tokens_details: TokenDetails | None = None
    cached_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None

    @property
    def shows_abort(self) -> bool:
        """Whether a prompt got no token, not even one to stop. In some APIs vLLM gives no other sign."""
        return bool(self.input_tokens) and self.output_tokens == 0

    def lacks_end_token(self, answer: Answer) -> bool:
        """Says whether each token has come as an event with text, so that none was left to end the answer.

        vLLM and SGLang count that token. Other servers may not, even those that pass for vLLM.
        """
        details = self.output_tokens_details
        is_vllms = details is not None and details.tool_output_tokens is not None
        is_counted = is_vllms or answer.counts_end_token
        return is_counted and answer.ends_by_token and self.output_tokens == answer.content_events


class LlamaTimings(Struct, gc=False):
    """llama.cpp's counts, which it sends unasked."""

    cache_n: int = 0
    prompt_n: int = 0
    predicted_n: int = 0


class Event(Struct, gc=False):
    """The fields that any API's event or whole answer may have. Decoding skips all others unread."""

    error: Any = None
    usage: Counts | None = None
    meta_info: Counts | None = None  # SGLang's name for `usage` on its own routes.
    timings: LlamaTimings | None = None


class ContentEvent(Struct, gc=False):
    """The base of an event that has only content. It does not decode if it has any field of `Event`."""

    error: None = None
    usage: None = None
    meta_info: None = None
    timings: None = None


class FlatError(Event, gc=False):
    message: Any = None


# OpenAI's chats and completions.


class _Choice(Struct, gc=False):
    delta: dict[str, Any] | None = None
    text: str | None = None
    finish_reason: str | None = None


class Chunk(Event, gc=False):
    choices: list[_Choice] | None = None


class _Delta(Struct, gc=False, forbid_unknown_fields=True):
    """The base of a delta that has one kind of content. Some engines spell the others out as null."""

    role: None = None
    content: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Any = None


class TextDelta(_Delta, gc=False):
    content: str | None = None
    reasoning: None = None
    reasoning_content: None = None
    tool_calls: None = None


class ReasoningDelta(_Delta, gc=False):
    content: None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: None = None


class _Function(Struct, gc=False):
    arguments: str
    name: None = None


class _Call(Struct, gc=False):
    function: _Function


class CallDelta(_Delta, gc=False, kw_only=True):
    content: None = None
    reasoning: None = None
    reasoning_content: None = None
    tool_calls: tuple[_Call]


_SomeDelta = TypeVar("_SomeDelta", bound=_Delta)


class _ContentChoice(Struct, Generic[_SomeDelta], gc=False):
    delta: _SomeDelta | None = None
    text: str = ""
    finish_reason: None = None


class ContentChunk(ContentEvent, Generic[_SomeDelta], gc=False, kw_only=True):
    choices: tuple[_ContentChoice[_SomeDelta]]


# Anthropic's messages.


class _MessageDelta(Struct, gc=False):
    stop_reason: str | UnsetType | None = UNSET


class MessageEvent(Event, gc=False):
    type: str = ""
    message: Event | None = None
    delta: _MessageDelta | None = None
    stop_reason: str | None = None


def message_deltas_decoder(field: str) -> Decoder[Any]:
    delta = defstruct("Delta", [("text", str)], rename={"text": field}, gc=False)
    fields: list[Any] = [("type", Literal["content_block_delta"]), ("delta", delta)]
    return Decoder(defstruct("Content", fields, bases=(ContentEvent,), kw_only=True, gc=False))


# OpenAI's responses and jobs.


class _Response(Event, gc=False):
    id: str = ""
    status: str | None = None


class ResponseEvent(_Response, gc=False):
    """An event of a stream. A whole answer is a response itself."""

    type: str = ""
    response: _Response | None = None
    code: str | int | None = None
    message: Any = None
    delta: Any = None


class ResponseDelta(ContentEvent, gc=False, kw_only=True):
    type: str
    delta: str


class JobEvent(Event, gc=False):
    id: str = ""
    status: str | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None


# Ollama.


class OllamaLine(Event, gc=False):
    done: bool | None = None
    prompt_eval_count: int | None = None
    prompt_eval_cached_count: int | None = None
    eval_count: int | None = None
