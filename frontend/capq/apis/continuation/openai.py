"""Continues OpenAI's chats and completions."""

from __future__ import annotations

import re

from capq.apis.continuation.continuation import CannotResume, Continuation, Ending, Json, chat_tool_call, sse

_REPEATED = ("id", "object", "created", "model", "system_fingerprint")


class ChatContinuation(Continuation):
    closing = re.compile(rb'finish_reason": ?"')

    def text_event(self, text: str) -> bytes:
        return self._chunk(self._content(text))

    def last_events(self, ending: Ending) -> bytes:
        calls = [
            {"index": index, **chat_tool_call(call.id, call.name, call.arguments)}
            for index, call in enumerate(ending.tool_calls.values())
        ]
        events = [self._chunk({"delta": {"tool_calls": calls}})] if calls else []
        events.append(self._chunk(self._content(""), ending.finish_reason))
        if (self._request.get("stream_options") or {}).get("include_usage"):
            prompt, cached, output = ending.usage
            usage: Json = {
                "prompt_tokens": prompt,
                "completion_tokens": output,
                "total_tokens": prompt + output,
            }
            if cached:
                usage["prompt_tokens_details"] = {"cached_tokens": cached}
            events.append(sse(self._repeated | {"choices": [], "usage": usage}))
        return b"".join(events) + b"data: [DONE]\n\n"

    def _read_opening(self, events: list[Json]) -> None:
        self._repeated = {key: events[0][key] for key in _REPEATED if key in events[0]}

    def _translate(self, request: Json) -> Json:
        return request

    def _content(self, text: str) -> Json:
        return {"delta": {"content": text} if text else {}}

    def _chunk(self, content: Json, finish_reason: str | None = None) -> bytes:
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}
        return sse(self._repeated | {"choices": [choice]})


class CompletionContinuation(ChatContinuation):
    route = "/v1/completions"

    def _content(self, text: str) -> Json:
        return {"text": text}

    def _extended(self, text: str) -> Json:
        prompt = self._request["prompt"]
        if type(prompt) is list and len(prompt) == 1:
            (prompt,) = prompt
        if type(prompt) is not str:
            raise CannotResume("its prompt is a batch, or token ids")
        return {"prompt": prompt + text}
