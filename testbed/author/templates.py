"""Chat templates. All give a new chat the same prompt, and they differ in what they do to half an answer."""

import json

EXACT = "exact"  # It appends the half answer to the prompt, as Llama's does.
CLOSES_THOUGHTS = "closes thoughts"  # It puts an empty thought before one that has none closed, as Qwen3's.
DROPS_THOUGHTS = "drops thoughts"  # It leaves out the half answer's reasoning, as R1's.
IGNORES_CONTINUING = "ignores continuing"  # It ends the half answer as a whole turn, as DeepSeek's.


def render(template, messages, tools, *, continues, opens_answer):
    """Gives a chat's prompt. The flags are `continue_final_message` and `add_generation_prompt`."""
    prompt = f"<|tools|>{' '.join(map(_tool, tools))}<|end|>" if tools else ""
    if not continues or template == IGNORES_CONTINUING:
        return prompt + "".join(map(_turn, messages)) + ("<|assistant|>" if opens_answer else "")
    half = text_of(messages[-1]["content"])
    thought = messages[-1].get("reasoning") or messages[-1].get("reasoning_content")
    if thought and template != DROPS_THOUGHTS:
        half = f"<think>{thought}</think>{half}"
    if template == CLOSES_THOUGHTS and "</think>" not in half:
        half = "<think></think>" + half
    return f"{prompt}{''.join(map(_turn, messages[:-1]))}<|{messages[-1]['role']}|>{half}"


def text_of(content):
    """Gives the text of a message's content, which may be in parts."""
    return "\n".join(part["text"] for part in content) if isinstance(content, list) else content or ""


def _turn(message):
    role = "system" if message["role"] == "developer" else message["role"]
    calls = "".join(_call(each["function"]) for each in message.get("tool_calls") or ())
    return f"<|{role}|>{text_of(message.get('content'))}{calls}<|end|>"


def _tool(tool):
    function = tool["function"]
    return f"{function['name']}({','.join(function['parameters']['properties'])})"


def _call(function):
    arguments = function["arguments"]
    values = json.loads(arguments) if isinstance(arguments, str) else arguments
    return f"<tool_call>{function['name']}{json.dumps(values, separators=(',', ':'))}</tool_call>"
