"""A replica that writes one known text in each API as vLLM does, can continue it, and can be cut anywhere."""

import json
import re
from typing import NamedTuple

from testbed.canned import DONE
from testbed.prompts import CHAT, COMPLETIONS, MESSAGES, RESPONSES

TOKENS = ["Café", ":", "\n", "\n", "   ", " if", " ☕", " error", "."]
TEXT = "".join(TOKENS)
PROMPT, PROMPT_TOKENS = "Say it.", 20
MODEL = {"id": "tiny", "object": "model", "owned_by": "vllm"}

_USER = [{"role": "user", "content": PROMPT}]
REQUESTS = {
    CHAT: {"messages": _USER, "stream_options": {"include_usage": True}},
    COMPLETIONS: {"prompt": PROMPT, "stream_options": {"include_usage": True}},
    MESSAGES: {"messages": _USER, "max_tokens": 100},
    RESPONSES: {"input": PROMPT},
}


def request(path, **fields):
    return {"model": "tiny", "stream": True, **REQUESTS[path], **fields}


def sse(document, name=None):
    head = f"event: {name}\n" if name else ""
    return f"{head}data: {json.dumps(document, ensure_ascii=False, separators=(',', ':'))}\n\n".encode()


def count_tokens(text):
    return next(count for count in range(len(TOKENS) + 1) if len("".join(TOKENS[:count])) >= len(text))


def events_for(call):
    """Gives the events of the whole answer to a request, which may have part of the text already."""
    body, name = call.json, f"{call.replica.port}"
    last = (body.get("messages") or [{}])[-1]
    begun = (
        last["content"] if last.get("role") == "assistant" else body.get("prompt", "").removeprefix(PROMPT)
    )
    assert TEXT.startswith(begun) and bool(body.get("continue_final_message")) == (
        last.get("role") == "assistant"
    )
    done = count_tokens(begun)
    tokens = TOKENS[done:][: body.get("max_tokens") or body.get("max_output_tokens")]
    is_limited = done + len(tokens) < len(TOKENS)
    writer = {MESSAGES: _messages, RESPONSES: _responses}.get(call.path, _chunks)
    return list(writer(call, name, tokens, PROMPT_TOKENS + done, is_limited))


def _chunks(call, name, tokens, prompt_tokens, is_limited):
    def chunk(text, reason=None):
        content = {"delta": {"content": text}} if call.path == CHAT else {"text": text}
        return sse({"id": name, "choices": [{"index": 0, **content, "finish_reason": reason}]})

    if call.path == CHAT:
        yield sse({"id": name, "choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]})
    yield from map(chunk, tokens[:-1])
    yield chunk("".join(tokens[-1:]), "length" if is_limited else "stop")
    if call.json.get("stream_options"):
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": len(tokens)}
        yield sse({"id": name, "choices": [], "usage": usage})
    yield DONE


def _messages(call, name, tokens, prompt_tokens, is_limited):
    def event(kind, **fields):
        return sse({"type": kind, **fields}, kind)

    yield event("message_start", message={"id": name, "usage": {"input_tokens": prompt_tokens}})
    yield event("content_block_start", index=0, content_block={"type": "text", "text": ""})
    for text in tokens:
        yield event("content_block_delta", index=0, delta={"type": "text_delta", "text": text})
    yield event("content_block_stop", index=0)
    reason = "max_tokens" if is_limited else "end_turn"
    yield event("message_delta", delta={"stop_reason": reason}, usage={"output_tokens": len(tokens)})
    yield event("message_stop")


def _responses(call, name, tokens, prompt_tokens, is_limited):
    numbers, text = iter(range(100)), "".join(tokens)

    def event(kind, **fields):
        return sse(
            {"type": f"response.{kind}", "sequence_number": next(numbers), **fields}, f"response.{kind}"
        )

    item = {"id": f"msg_{name}", "type": "message"}
    yield event("created", response={"id": name, "status": "in_progress"})
    yield event("output_item.added", output_index=0, item=item)
    for delta in tokens:
        yield event("output_text.delta", item_id=item["id"], delta=delta)
    yield event("output_text.done", item_id=item["id"], text=text)
    usage = {"input_tokens": prompt_tokens, "output_tokens": len(tokens)}
    output = [item | {"content": [{"text": text}]}]
    status = "incomplete" if is_limited else "completed"
    yield event("completed", response={"id": name, "status": status, "output": output, "usage": usage})


def tokenize(body):
    last = (body.get("messages") or [{}])[-1]
    text = body.get("prompt", PROMPT + (last["content"] if last.get("role") == "assistant" else ""))
    return [0] * PROMPT_TOKENS * text.startswith(PROMPT) + [
        *range(1, count_tokens(text.removeprefix(PROMPT)) + 1)
    ]


def is_question(call):
    """Says whether a call is one by which capq checks a replica, and not one for the answer."""
    return not (call.json or {}).get("stream")


def write_whole(call):
    if call.path == "/tokenize":
        return call.reply(200, {"tokens": tokenize(call.json)})
    if call.path == "/detokenize":
        return call.reply(200, {"prompt": "".join(["#", *TOKENS][token] for token in call.json["tokens"])})
    if call.method == "GET":
        return call.reply(404)
    if is_question(call):
        return call.reply(200, {"id": "1", "usage": {"input_tokens": PROMPT_TOKENS, "output_tokens": 1}})
    call.begin()
    call.write(b"".join(events_for(call)))
    return call.end()


class Heard(NamedTuple):
    text: str
    prompt_tokens: int
    output_tokens: int
    is_limited: bool = False


WHOLE = Heard(TEXT, PROMPT_TOKENS, len(TOKENS))


def heard(path, answer):
    """Checks that a client got one well-formed answer, and gives what that says."""
    assert (answer.status, answer.finished) == (200, True), answer
    answer.body += b"\n\n"  # An engine that ends its answer properly may leave these out.
    events = answer.events
    assert len(set(re.findall(r'"(?:item_)?id":"(?:msg_)?(\d+)"', answer.text))) == 1
    if path == MESSAGES:
        kinds = [event["type"] for event in events if event["type"] != "content_block_delta"]
        assert kinds == [
            "message_start",
            "content_block_start",
            "content_block_stop",
            "message_delta",
            "message_stop",
        ]
        text = "".join(event["delta"]["text"] for event in events[2:-3])
        counts = events[0]["message"]["usage"]["input_tokens"], events[-2]["usage"]["output_tokens"]
        return Heard(text, *counts, events[-2]["delta"]["stop_reason"] == "max_tokens")
    if path == RESPONSES:
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        text, response = "".join(event.get("delta", "") for event in events), events[-1]["response"]
        assert [event["text"] for event in events if "text" in event] == [text]
        assert response["output"][0]["content"][0]["text"] == text
        usage = response["usage"]
        return Heard(text, usage["input_tokens"], usage["output_tokens"], response["status"] == "incomplete")
    choices = [event["choices"][0] for event in events[:-1]]
    assert answer.text.count("[DONE]") == 1 and answer.text.count('"role"') == (path == CHAT)
    assert [bool(choice.get("finish_reason")) for choice in choices] == [False] * (len(choices) - 1) + [True]
    text = "".join(choice.get("text") or choice.get("delta", {}).get("content", "") for choice in choices)
    usage = events[-1]["usage"]
    return Heard(
        text, usage["prompt_tokens"], usage["completion_tokens"], choices[-1]["finish_reason"] == "length"
    )
