"""Writes one request in the words of any API."""

from msgspec import Struct

from testbed.author.orders import CHAT, COMPLETIONS, MESSAGES, OLLAMA_CHAT, OLLAMA_GENERATE, RESPONSES

GREEDY, TOP_K, SEEDED, SAMPLED = "greedy", "top_k", "seeded", "sampled"
BILLING = "x-anthropic-billing-header: cc_version=2.1; cch=7f3a;"

_SAMPLING = {
    GREEDY: {"temperature": 0},
    TOP_K: {"temperature": 0.8, "top_k": 1},
    SEEDED: {"temperature": 0.8, "seed": 7},
    SAMPLED: {"temperature": 0.8},
}
_SCHEMA = {"type": "object", "properties": {"q": {"type": "string"}}}
_TOOLS = [{"name": name, "description": "A tool.", "parameters": _SCHEMA} for name in ("look_up", "weigh")]
_CHAT_TOOLS = [{"type": "function", "function": tool} for tool in _TOOLS]


class Wish(Struct, frozen=True, repr_omit_defaults=True):
    """What a client wants. Each API leaves out what it has no words for."""

    question: str = "How is bread made?"
    model: str = "toy"
    is_stream: bool = True
    sampling: str = GREEDY
    limit: int | None = None
    stop_strings: tuple[str, ...] = ()
    system: tuple[str, ...] = ()
    has_tools: bool = False
    has_history: bool = False  # A tool was called in an earlier turn.
    is_json: bool = False
    is_penalized: bool = False
    hides_reasoning: bool = False
    wants_usage: bool = False
    may_be_stored: bool = False


def request_for(route, wish):
    fields = {"model": wish.model, "stream": wish.is_stream} | _REQUESTS[route](wish)
    return _given(fields)


def _given(fields):
    return {name: value for name, value in fields.items() if value is not None}


def _options(wish):
    more = {"stop": list(wish.stop_strings) or None, "frequency_penalty": 2 if wish.is_penalized else None}
    return _SAMPLING[wish.sampling] | more


def _openai_options(wish):
    usage = {"include_usage": True} if wish.wants_usage and wish.is_stream else None
    return _options(wish) | {"max_tokens": wish.limit, "stream_options": usage}


def _chat_messages(wish, arguments):
    messages = [{"role": "system", "content": text} for text in wish.system]
    messages.append({"role": "user", "content": wish.question})
    if wish.has_history:
        call = {"id": "call_0", "type": "function", "function": {"name": "weigh", "arguments": arguments}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": "call_0", "content": "500 g"})
    return messages


def _chat(wish):
    return _openai_options(wish) | {
        "messages": _chat_messages(wish, '{"q": "flour"}'),
        "tools": _CHAT_TOOLS if wish.has_tools else None,
        "response_format": {"type": "json_object"} if wish.is_json else None,
        "include_reasoning": False if wish.hides_reasoning else None,
    }


def _completion(wish):
    return _openai_options(wish) | {"prompt": f"{wish.question}\nAnswer:"}


def _messages(wish):
    messages = [{"role": "user", "content": [{"type": "text", "text": wish.question}]}]
    if wish.has_history:
        use = {"type": "tool_use", "id": "call_0", "name": "weigh", "input": {"q": "flour"}}
        result = {"type": "tool_result", "tool_use_id": "call_0", "content": "500 g"}
        messages += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    tools = [{"name": tool["name"], "description": "A tool.", "input_schema": _SCHEMA} for tool in _TOOLS]
    return _SAMPLING[SAMPLED if wish.sampling == SEEDED else wish.sampling] | {
        "messages": messages,
        "system": [{"type": "text", "text": text} for text in wish.system] or None,
        "max_tokens": wish.limit or 1000,
        "stop_sequences": list(wish.stop_strings) or None,
        "tools": tools if wish.has_tools else None,
    }


def _response(wish):
    items = [{"role": "user", "content": [{"type": "input_text", "text": wish.question}]}]
    items.append(
        {"type": "function_call", "call_id": "call_0", "name": "weigh", "arguments": '{"q":"flour"}'}
    )
    items.append({"type": "function_call_output", "call_id": "call_0", "output": "500 g"})
    return _SAMPLING[wish.sampling] | {
        "input": items if wish.has_history else wish.question,
        "instructions": " ".join(wish.system) or None,
        "max_output_tokens": wish.limit,
        "tools": [{"type": "function", **tool} for tool in _TOOLS] if wish.has_tools else None,
        "text": {"format": {"type": "json_object"}} if wish.is_json else None,
        "store": None if wish.may_be_stored else False,
    }


def _ollama_options(wish):
    options = _given(_options(wish) | {"num_predict": wish.limit})
    stream = None if wish.is_stream else False  # It streams unless it is told not to.
    return {"options": options, "format": "json" if wish.is_json else None, "stream": stream}


def _ollama_chat(wish):
    tools = _CHAT_TOOLS if wish.has_tools else None
    return _ollama_options(wish) | {"messages": _chat_messages(wish, {"q": "flour"}), "tools": tools}


def _ollama_generate(wish):
    return _ollama_options(wish) | {"prompt": wish.question, "system": " ".join(wish.system) or None}


_REQUESTS = {
    CHAT: _chat,
    COMPLETIONS: _completion,
    MESSAGES: _messages,
    RESPONSES: _response,
    OLLAMA_CHAT: _ollama_chat,
    OLLAMA_GENERATE: _ollama_generate,
}
