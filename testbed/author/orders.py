"""Reads a request of any API as an order: a prompt's tokens, and how to write what follows them."""

import json
import math
from typing import NamedTuple

from testbed.author import templates
from testbed.author.tokenizer import encode

VLLM, SGLANG, LLAMA_CPP, OLLAMA = "vllm", "sglang", "llama.cpp", "ollama"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
OLLAMA_CHAT, OLLAMA_GENERATE = "/api/chat", "/api/generate"

USUAL_COMPLETION_TOKENS = 16
_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "num_predict")


class Order(NamedTuple):
    route: str
    prompt: tuple[int, ...]
    is_stream: bool
    wants_usage: bool
    limit: float
    is_greedy: bool
    seed: int | None
    stop_strings: tuple[str, ...]
    is_penalized: bool
    is_json: bool
    has_tools: bool
    hides_reasoning: bool

    @property
    def is_deterministic(self):
        return self.is_greedy or self.seed is not None


def read_order(engine, template, route, request):
    """Raises LookupError, TypeError or ValueError if the request is not one of that route."""
    is_native = route in (OLLAMA_CHAT, OLLAMA_GENERATE)
    options = request.get("options") or {} if is_native else request
    limits = [options[name] for name in _LIMITS if options.get(name) is not None]
    if limits and limits[0] < 1:
        raise ValueError("the limit must be at least 1")
    has_usual_limit = route == COMPLETIONS and engine in (VLLM, SGLANG) and "max_tokens" not in request
    stops = options.get("stop_sequences" if route == MESSAGES else "stop") or ()
    form = (request.get("text") or {}).get("format") or request.get("response_format") or {}
    return Order(
        route=route,
        prompt=tuple(encode(prompt_of(engine, template, route, request))),
        is_stream=request.get("stream", is_native),
        wants_usage=bool((request.get("stream_options") or {}).get("include_usage")),
        limit=limits[0] if limits else USUAL_COMPLETION_TOKENS if has_usual_limit else math.inf,
        is_greedy=options.get("temperature") == 0 or options.get("top_k") == 1,
        seed=None if route == MESSAGES else options.get("seed"),
        stop_strings=(stops,) if isinstance(stops, str) else tuple(stops),
        is_penalized=bool(options.get("frequency_penalty") or options.get("presence_penalty")),
        is_json=request.get("format") == "json" or form.get("type", "text") != "text",
        has_tools=bool(request.get("tools")),
        hides_reasoning=request.get("include_reasoning") is False,
    )


def prompt_of(engine, template, route, request):
    if route == COMPLETIONS:
        return "".join(request["prompt"])
    messages, tools = _AS_CHAT[route](engine, request)
    if engine == LLAMA_CPP:  # It continues the assistant's message without being asked.
        continues = messages[-1]["role"] == "assistant"
        opens_answer = not continues
    elif engine == OLLAMA:
        continues, opens_answer = False, True
    else:
        continues = bool(request.get("continue_final_message"))
        opens_answer = request.get("add_generation_prompt", engine == VLLM or not continues)
    if continues and opens_answer:
        raise ValueError("continue_final_message and add_generation_prompt exclude each other")
    return templates.render(template, messages, tools, continues=continues, opens_answer=opens_answer)


def _from_chat(engine, request):
    return request["messages"], request.get("tools")


def _from_generate(engine, request):
    return [*_system(request.get("system")), {"role": "user", "content": request["prompt"]}], None


def _from_messages(engine, request):
    system = request.get("system")
    if isinstance(system, list):
        texts = [block["text"] for block in system]
        if engine == VLLM:
            texts = [text for text in texts if not text.startswith("x-anthropic-billing-header")]
        system = ("\n" if engine == SGLANG else "").join(texts)
    messages = _system(system)
    for message in request["messages"]:
        content = message["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        messages += [
            {"role": "tool", "content": block["content"]}
            for block in blocks
            if block["type"] == "tool_result"
        ]
        texts = [block for block in blocks if block["type"] == "text"]
        calls = [
            _call(block["name"], json.dumps(block["input"]))
            for block in blocks
            if block["type"] == "tool_use"
        ]
        if texts or calls:
            messages.append({"role": message["role"], "content": texts, "tool_calls": calls})
    return messages, [_tool(each["name"], each["input_schema"]) for each in request.get("tools") or ()]


def _from_responses(engine, request):
    messages, given = _system(request.get("instructions")), request["input"]
    for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
        if item.get("type") == "function_call":
            messages.append({"role": "assistant", "tool_calls": [_call(item["name"], item["arguments"])]})
        elif item.get("type") == "function_call_output":
            messages.append({"role": "tool", "content": item["output"]})
        else:
            messages.append({"role": item["role"], "content": item["content"]})
    return messages, [_tool(each["name"], each["parameters"]) for each in request.get("tools") or ()]


def _system(text):
    return [{"role": "system", "content": text}] if text else []


def _call(name, arguments):
    return {"function": {"name": name, "arguments": arguments}}


def _tool(name, parameters):
    return {"function": {"name": name, "parameters": parameters}}


_AS_CHAT = {
    CHAT: _from_chat,
    OLLAMA_CHAT: _from_chat,
    OLLAMA_GENERATE: _from_generate,
    MESSAGES: _from_messages,
    RESPONSES: _from_responses,
}
