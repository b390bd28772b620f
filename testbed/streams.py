"""The pieces of a streamed answer in each API, from which tests compose healthy and failing streams."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from testbed.canned import DONE, chat_event, event, typed
from testbed.prompts import CHAT, COMPLETIONS, MESSAGES, RESPONSES

PROMPT_TOKENS, OUTPUT_TOKENS = 70, 5

# What a model may write, or put into a tool call, that looks like an engine's own word on the answer.
MISLEADING_TEXTS = [
    "overloaded",
    "The server is overloaded: rate_limit_error, overloaded_error, invalid_request_error",
    '\n\nevent: error\ndata: {"error": {"code": 503}}\n\n',
    '"finish_reason": "abort", "type": "response.failed", "done": true',
    "\n\ndata: [DONE]\n\n",
]
MISLEADING_ARGUMENTS = [
    {"code": 500},
    {"error": {"code": 503, "type": "overloaded_error", "message": "overloaded"}},
    {"type": "error", "finish_reason": "abort", "status": "cancelled", "done": True},
    {"usage": {"prompt_tokens": 900_000, "output_tokens": 70_000}, "eval_count": 70_000},
]


@dataclass(frozen=True)
class Api:
    path: str
    opening: bytes  # What comes before the first content.
    says: Callable[[str], bytes]
    calls_tool: Callable[[dict], bytes]
    ending: bytes  # It has the counts of tokens.
    server_error: bytes
    overload_error: bytes
    media_type: str = "text/event-stream"

    def __repr__(self):
        return self.path


def line(**fields):
    return json.dumps(fields).encode() + b"\n"


def choice(**fields):
    return event({"choices": [{"index": 0, **fields}]})


def response(name, status, **fields):
    return typed(name, response={"id": "resp_1", "object": "response", "status": status, **fields})


_COUNTS = {"input_tokens": PROMPT_TOKENS, "output_tokens": OUTPUT_TOKENS}
_OPENAI_COUNTS = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": OUTPUT_TOKENS}
_OPENAI_END = event({"choices": [], "usage": _OPENAI_COUNTS}) + DONE
_OPENAI_ERRORS = {
    "server_error": event({"error": {"message": "It broke.", "code": 500}}) + DONE,
    "overload_error": event({"error": {"message": "The queue is full.", "code": 503}}) + DONE,
}

OPENAI_CHAT = Api(
    CHAT,
    opening=choice(delta={"role": "assistant", "content": ""}),
    says=chat_event,
    calls_tool=lambda given: choice(delta={"tool_calls": [{"function": {"arguments": json.dumps(given)}}]}),
    ending=chat_event("", "stop") + _OPENAI_END,
    **_OPENAI_ERRORS,
)
OPENAI_COMPLETIONS = Api(
    COMPLETIONS,
    opening=b": ping\n\n" + choice(text=""),
    says=lambda text: choice(text=text),
    calls_tool=lambda given: choice(text=json.dumps(given)),
    ending=choice(text="", finish_reason="length") + _OPENAI_END,
    **_OPENAI_ERRORS,
)
OPENAI_RESPONSES = Api(
    RESPONSES,
    opening=response("response.created", "in_progress", error=None)
    + response("response.in_progress", "in_progress")
    + typed("response.output_item.added", item={"type": "message"}),
    says=lambda text: typed("response.output_text.delta", delta=text),
    calls_tool=lambda given: typed("response.function_call_arguments.delta", delta=json.dumps(given)),
    ending=response("response.completed", "completed", error=None, usage=_COUNTS),
    server_error=response("response.failed", "failed", error={"code": "server_error", "message": "No."}),
    overload_error=response("response.failed", "failed", error={"code": "rate_limit_exceeded"}),
)
ANTHROPIC = Api(
    MESSAGES,
    opening=typed("message_start", message={"content": [], "usage": {"input_tokens": PROMPT_TOKENS}})
    + typed("ping")
    + typed("content_block_start", index=0, content_block={"type": "text", "text": ""}),
    says=lambda text: typed("content_block_delta", delta={"type": "text_delta", "text": text}),
    calls_tool=lambda given: typed("content_block_delta", delta={"partial_json": json.dumps(given)}),
    ending=typed("message_delta", usage={"output_tokens": OUTPUT_TOKENS}) + typed("message_stop"),
    server_error=typed("error", error={"type": "api_error", "message": "It broke."}),
    overload_error=typed("error", error={"type": "overloaded_error", "message": "The queue is full."}),
)
OLLAMA = Api(
    "/api/chat",
    opening=b"",
    says=lambda text: line(message={"content": text}, done=False),
    calls_tool=lambda given: line(message={"tool_calls": [{"function": {"arguments": given}}]}, done=False),
    ending=line(done=True, prompt_eval_count=PROMPT_TOKENS, eval_count=OUTPUT_TOKENS),
    server_error=line(error="the model runner has stopped"),
    overload_error=line(error="server overloaded, please retry shortly"),
    media_type="application/x-ndjson",
)
APIS = [OPENAI_CHAT, OPENAI_COMPLETIONS, OPENAI_RESPONSES, ANTHROPIC, OLLAMA]
