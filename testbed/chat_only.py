"""Scripts for a replica that has chat completions and no other API."""

import httpx

from testbed.canned import DONE, event
from testbed.prompts import CHAT
from testbed.waiting import PATIENCE_S

PROMPT_TOKENS, CACHED_TOKENS, OUTPUT_TOKENS = 30, 20, 7
USAGE = {
    "prompt_tokens": PROMPT_TOKENS,
    "completion_tokens": OUTPUT_TOKENS,
    "total_tokens": PROMPT_TOKENS + OUTPUT_TOKENS,
    "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS},
}
TOO_LONG = "This model's maximum context length is 4096 tokens. However, you requested 9000 tokens."
_HEAD = {"id": "chatcmpl-1", "created": 1, "model": "tiny"}


def chat_only(script):
    """A script that leaves chats to `script`, and knows no other route."""
    return lambda call: script(call) if call.path == CHAT else call.reply(404, {"detail": "Not Found"})


def chats_at(replica):
    return [call.json for call in replica.arrivals if call.path == CHAT]


def text(words):
    return {"content": words}


def thought(words):
    return {"reasoning_content": words}


def calling(index, name=None, arguments=None, call_id=None):
    """A delta with a piece of a tool call. What is None is absent."""
    function = _given(name=name, arguments=arguments)
    return {"tool_calls": [_given(index=index, id=call_id, type=name and "function", function=function)]}


def chunk(delta, finish_reason=None):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return event(_HEAD | {"object": "chat.completion.chunk", "choices": [choice]})


def saying(*deltas, finish_reason=None, usage=USAGE):
    """A script that gives these deltas as a stream, or joined as one document if no stream was asked for."""
    reason = finish_reason or ("tool_calls" if any("tool_calls" in each for each in deltas) else "stop")

    def script(call):
        if not call.json.get("stream"):
            choice = {"index": 0, "message": _joined(deltas), "finish_reason": reason}
            return call.reply(200, _HEAD | {"object": "chat.completion", "choices": [choice], "usage": usage})
        call.begin()
        for delta in ({"role": "assistant", "content": ""}, *deltas):
            call.write(chunk(delta))
        call.write(chunk({}, reason))
        if call.json.get("stream_options", {}).get("include_usage"):
            call.write(event(_HEAD | {"choices": [], "usage": usage}))
        call.write(DONE)
        return call.end()

    return script


def refusing(status, message, headers=None, **fields):
    return lambda call: call.reply(status, {"error": {"message": message, **fields}}, headers)


def relaying(url, on_data=lambda data: None, **fields):
    """A script that has the engine at `url` answer each chat, with these fields added."""

    async def script(call):
        async with (
            httpx.AsyncClient(timeout=4 * PATIENCE_S, trust_env=False, verify=False) as client,
            client.stream("POST", url + CHAT, json=call.json | fields) as answer,
        ):
            call.begin(answer.status_code, {"content-type": answer.headers["content-type"]})
            async for data in answer.aiter_bytes():
                on_data(data)
                call.write(data)
        call.end()

    return script


def _joined(deltas):
    message, calls = {"role": "assistant", "content": None}, {}
    for delta in deltas:
        for name in delta.keys() - {"tool_calls"}:
            message[name] = (message.get(name) or "") + delta[name]
        for piece in delta.get("tool_calls", ()):
            call = calls.setdefault(piece["index"], {"type": "function", "function": {"arguments": ""}})
            arguments = call["function"]["arguments"] + piece["function"].get("arguments", "")
            call["function"] |= piece["function"] | {"arguments": arguments}
            call |= _given(id=piece.get("id"))
    return message | _given(tool_calls=list(calls.values()) or None)


def _given(**fields):
    return {name: value for name, value in fields.items() if value is not None}
