"""Continues OpenAI's Responses, as a chat."""

from __future__ import annotations

import re

from capq.apis.continuation.continuation import (
    CannotResume,
    Continuation,
    Ending,
    Json,
    ToolCall,
    chat_tool_call,
    shared_fields,
    sse,
    text_content,
)

_TRANSLATED = ("input", "instructions", "max_output_tokens", "tools", "tool_choice", "text")
_IGNORED = (
    *("stream", "stream_options", "store", "metadata", "user", "service_tier"),
    *("prompt_cache_key", "safety_identifier"),
)
_TEXT = ("input_text", "output_text")
_PLACE = ("item_id", "output_index", "content_index")


class ResponsesContinuation(Continuation):
    closing = re.compile(rb'\.done"')

    def text_event(self, text: str) -> bytes:
        return self._event("output_text.delta", **self._place, delta=text, logprobs=[])

    def last_events(self, ending: Ending) -> bytes:
        text, place = self._transcript.text.decode(), self._place
        part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
        output = [self._item | {"status": "completed", "content": [part]}]
        events = [
            self._event("output_text.done", **place, text=text, logprobs=[]),
            self._event("content_part.done", **place, part=part),
            self._event("output_item.done", output_index=0, item=output[0]),
        ]
        for index, call in enumerate(ending.tool_calls.values(), 1):
            output.append(item := _call_item(call))
            where = {"item_id": item["id"], "output_index": index}
            events += [
                self._event("output_item.added", output_index=index, item=item | {"arguments": ""}),
                self._event("function_call_arguments.delta", **where, delta=call.arguments),
                self._event(
                    "function_call_arguments.done", **where, name=call.name, arguments=call.arguments
                ),
                self._event("output_item.done", output_index=index, item=item),
            ]
        response = self._response | {"status": "completed", "output": output, "usage": _usage(ending)}
        if ending.finish_reason == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return b"".join(events) + self._event(response["status"], response=response)

    def _read_opening(self, events: list[Json]) -> None:
        by_type = {event["type"].removeprefix("response."): event for event in events}
        self._response, self._item = by_type["created"]["response"], by_type["output_item.added"]["item"]
        self._place = {key: value for key, value in by_type["output_text.delta"].items() if key in _PLACE}

    def _translate(self, request: Json) -> Json:
        if request.get("store") is not False:
            raise CannotResume("the engine may have been about to store it")
        chat, given = shared_fields(request, _TRANSLATED + _IGNORED), request["input"]
        messages = chat["messages"] = []
        if instructions := request.get("instructions"):
            messages.append({"role": "system", "content": instructions})
        for item in [{"role": "user", "content": given}] if type(given) is str else given:
            _add_item(messages, item)
        chat["response_format"] = (request.get("text") or {}).get("format")
        if limit := request.get("max_output_tokens"):
            chat["max_tokens"] = limit
        if tools := request.get("tools"):
            chat["tools"], chat["tool_choice"] = (
                list(map(_chat_tool, tools)),
                request.get("tool_choice") or "auto",
            )
        return {key: value for key, value in chat.items() if value is not None}

    def _event(self, kind: str, **fields: object) -> bytes:
        transcript = self._transcript
        if transcript.last_number is not None:
            fields["sequence_number"] = transcript.last_number = transcript.last_number + 1
        return sse({"type": f"response.{kind}", **fields}, is_named=True)


def _add_item(messages: list[Json], item: Json) -> None:
    match item.get("type", "message"):
        case "message":
            messages.append({"role": item["role"], "content": text_content(item["content"], _TEXT)})
        case "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            call = chat_tool_call(item["call_id"], item["name"], item["arguments"])
            messages[-1].setdefault("tool_calls", []).append(call)
        case "function_call_output":
            result = text_content(item["output"], _TEXT)
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": result})
        case _:
            raise CannotResume("its prompt has more than text and tool calls")


def _chat_tool(tool: Json) -> Json:
    if tool["type"] != "function":
        raise CannotResume("it has a tool that the engine runs")
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}


def _call_item(call: ToolCall) -> Json:
    ids = {"id": f"fc_{call.id}", "call_id": call.id}
    return {
        "type": "function_call",
        **ids,
        "name": call.name,
        "arguments": call.arguments,
        "status": "completed",
    }


def _usage(ending: Ending) -> Json:
    prompt, cached, output = ending.usage
    return {
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": cached},
        "output_tokens": output,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": prompt + output,
    }
