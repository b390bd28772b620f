"""The default answers of a scripted replica, in OpenAI's and Anthropic's shapes, and events to script with.

The answers imitate no particular engine. testbed.engines has the mocks that do.
"""

import hashlib
import json
import uuid

WORDS = ["One", " two", " three", " four", " five"]
TEXT = "".join(WORDS)
BLOCK_CHARS = 256
CHARS_PER_TOKEN = 4


def event(data, name=None):
    """One server-sent event."""
    head = f"event: {name}\n" if name else ""
    return f"{head}data: {data if isinstance(data, str) else json.dumps(data)}\n\n".encode()


def typed(name, **fields):
    """An event that has its name as its `type` too, as those of Messages and Responses do."""
    return event({"type": name, **fields}, name)


def chat_event(text, finish_reason=None):
    choice = {"index": 0, "delta": {"content": text}, "finish_reason": finish_reason}
    return event({"id": "chatcmpl-1", "object": "chat.completion.chunk", "choices": [choice]})


DONE = event("[DONE]")


class CannedAnswers:
    """Answers with TEXT, and keeps a prefix cache and the stored responses."""

    def __init__(self):
        self._blocks = set()
        self._responses = {}

    def answer(self, call):
        """Returns a status, and either a JSON document or a list of events."""
        request = call.json if isinstance(call.json, dict) else {}
        if call.path.startswith("/v1/responses/"):
            return self._stored(call.path.split("/")[3])
        if (previous := request.get("previous_response_id")) and previous not in self._responses:
            return self._stored(previous)
        shape = {
            "/v1/chat/completions": self._chat,
            "/v1/completions": self._chat,
            "/v1/messages": self._message,
            "/v1/responses": self._response,
        }.get(call.path)
        if shape is None:
            return 200, {"method": call.method, "target": call.target}
        call.prompt_tokens, call.cached_tokens = self._prefill(request)
        whole, events = shape(call.prompt_tokens, call.cached_tokens)
        return 200, events if request.get("stream") else whole

    def _prefill(self, request):
        fields = ("model", "cache_salt", "tools", "system", "instructions", "messages", "input", "prompt")
        prompt = _text([request.get(field) for field in fields]).encode(errors="replace")
        chain, cached = hashlib.sha1(), 0
        for start in range(0, len(prompt) - BLOCK_CHARS + 1, BLOCK_CHARS):
            chain.update(prompt[start : start + BLOCK_CHARS])
            cached += BLOCK_CHARS * (chain.digest() in self._blocks)
            self._blocks.add(chain.digest())
        return len(prompt) // CHARS_PER_TOKEN, cached // CHARS_PER_TOKEN

    def _stored(self, response_id):
        if response_id in self._responses:
            return 200, self._responses[response_id]
        return 404, {"error": {"message": f"No response {response_id} here."}}

    def _chat(self, prompt_tokens, cached_tokens):
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": len(WORDS),
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }
        choice = {"index": 0, "message": {"role": "assistant", "content": TEXT}, "finish_reason": "stop"}
        whole = {"id": "chatcmpl-1", "object": "chat.completion", "choices": [choice], "usage": usage}
        ending = [chat_event("", "stop"), event({"choices": [], "usage": usage}), DONE]
        return whole, [*map(chat_event, WORDS), *ending]

    def _message(self, prompt_tokens, cached_tokens):
        usage = {
            "input_tokens": prompt_tokens - cached_tokens,
            "cache_read_input_tokens": cached_tokens,
            "output_tokens": len(WORDS),
        }
        empty = {"id": "msg_1", "type": "message", "role": "assistant", "content": [], "usage": usage}
        events = [
            typed("message_start", message=empty),
            typed("content_block_start", index=0, content_block={"type": "text", "text": ""}),
            *(typed("content_block_delta", index=0, delta={"type": "text_delta", "text": w}) for w in WORDS),
            typed("content_block_stop", index=0),
            typed("message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": len(WORDS)}),
            typed("message_stop"),
        ]
        return empty | {"content": [{"type": "text", "text": TEXT}], "stop_reason": "end_turn"}, events

    def _response(self, prompt_tokens, cached_tokens):
        begun = {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "status": "in_progress"}
        usage = {
            "input_tokens": prompt_tokens,
            "input_tokens_details": {"cached_tokens": cached_tokens},
            "output_tokens": len(WORDS),
        }
        message = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": TEXT}]}
        whole = self._responses[begun["id"]] = begun | {
            "status": "completed",
            "output": [message],
            "usage": usage,
        }
        return whole, [
            typed("response.created", response=begun),
            *(typed("response.output_text.delta", delta=word) for word in WORDS),
            typed("response.completed", response=whole),
        ]


def _text(value):
    """A stand-in for a chat template."""
    if isinstance(value, dict):
        return _text([value[key] for key in sorted(value) if key not in ("type", "cache_control")])
    if isinstance(value, list):
        return "".join(map(_text, value))
    return "" if value is None or str(value).startswith("x-anthropic-billing-header") else str(value)
