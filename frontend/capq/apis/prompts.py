"""Describes a request body to the broker: chained hashes of its prompt, and never its text.

The chain follows what the engine will see, not how the client spelled it. So it leaves out what
changes between the turns of one conversation: key order, string against list of parts, cache marks,
reasoning and billing nonces. Frontends of the last release must give the same hashes.
"""

from __future__ import annotations

import json
import struct
from typing import Any, Final

import msgspec
from librt.strings import BytesWriter, write_u32_le, write_u64_le
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from capq.apis.body import BATCHED, Body, messages_of, to_number
from capq.protocol.acquires import Prompt
from capq.protocol.keys import key_of
from capq.protocol.messages import END_BYTES, HASH_BYTES, MAX_BLOCKS, UINT32_MAX

MEDIA_BYTES: Final = 4096  # An image or a file stands for about a thousand tokens, whatever its size.
MAX_DEPTH: Final = 200  # Compiled functions do not count their depth, and would overflow the stack.

_CACHE_MARKS: Final = ("cache_control", "prompt_cache_breakpoint")
_REASONING: Final = ("thinking", "redacted_thinking", "reasoning")
_MEDIA: Final = ("image", "audio", "video", "file", "document")
BILLING_LINE: Final = "x-anthropic-billing-header:"
_CHAT_LIMITS: Final = ("max_completion_tokens", "max_tokens")
# The fields that limit an answer on each route. Engines ignore those of other routes.
_LIMITS: Final[dict[str, tuple[str, ...]]] = {
    **dict.fromkeys(
        ["/v1/chat/completions", "/chat/completions", "/v1/chat/completions/batch"], _CHAT_LIMITS
    ),
    **dict.fromkeys(["/v1/completions", "/v1/messages", "/cohere/v2/chat"], ("max_tokens",)),
    **dict.fromkeys(["/v1/responses", "/responses"], ("max_output_tokens",)),
    **dict.fromkeys(["/api/chat", "/api/generate"], ("num_predict",)),
    **dict.fromkeys(["/completion", "/completions", "/infill"], ("n_predict", "max_tokens")),
}
_sorted_json: Final = msgspec.json.Encoder(order="sorted").encode


def describe(body: Body, model: str, salt: int = 0, *, route: str = "", identifies: bool = False) -> Prompt:
    """Describes a generation request. Prompts match only if their model and their salt are the same."""
    pieces = _pieces(body)
    prompt = _chain(pieces, key_of(f"{model}\0{body.cache_salt or ''}") ^ salt)
    prompt.streaming, prompt.sequences = body.stream is True, count_sequences(body)
    prompt.has_choices = prompt.sequences > 1 and _choices(body) > 1
    prompt.max_tokens = _output_limit(body, route)
    if type(body.previous_response_id) is str:
        prompt.pin = key_of(body.previous_response_id)
    if name := _conversation(body.session_id or body.prompt_cache_key or body.conversation, body.metadata):
        prompt.conversation = key_of(name) ^ salt
    if identifies:  # Many conversations may share a `prompt_cache_key`, so that alone does not do.
        session = _conversation(body.session_id or body.conversation, body.metadata)
        prompt.identity = key_of(session) or _opening(body, pieces, prompt.conversation ^ salt)
    return prompt


def _output_limit(body: Body, route: str) -> int:
    """Gives a limit that holds whichever field an engine prefers, or 0. Without a route, any field counts."""
    most, holds, known = 0, not route, _LIMITS.get(route, ())
    for name, limit in (
        ("max_completion_tokens", body.max_completion_tokens),
        ("max_tokens", body.max_tokens),
        ("max_output_tokens", body.max_output_tokens),
        ("n_predict", body.n_predict),
        ("num_predict", body.options.get("num_predict") if type(body.options) is dict else None),
    ):
        if limit is not None:
            if type(limit) is not int or limit <= 0:  # To some engines, -1 means no limit.
                return 0
            most, holds = max(most, min(limit, UINT32_MAX)), holds or name in known
    return most if holds else 0


def _opening(body: Body, pieces: list[bytes], seed: int) -> int:
    """Hashes what the user said before the first answer. Many share a system prompt, and it may change."""
    messages, has_begun = body.messages or (messages_of(body.input) if body.input else []), False
    for message, piece in zip(messages, pieces[len(pieces) - len(messages) :], strict=True):
        if message.role == "user":
            seed, has_begun = xxh3_64_intdigest(piece, seed), True
        elif has_begun and message.role not in ("system", "developer"):
            break
    return seed if has_begun else xxh3_64_intdigest(pieces[-1], seed)


def count_sequences(body: Body) -> int:
    """Counts the sequences that an engine will run: the choices times the prompts. 0 stands for 1."""
    choices = _choices(body) if body.n or body.best_of or body.n_cmpl or body.sampling_params else 1
    # A batch of chats is a list of lists, each of which was taken for a message.
    batch = len(body.messages) if body.messages and body.messages[0].role == BATCHED else 1
    # The longest counts, since a route reads one of these fields and ignores the others.
    for prompts in (body.prompt, body.text, body.inputs, body.input_ids, body.input, body.texts):
        if type(prompts) is dict and type(sentences := prompts.get("sentences")) is list:
            batch = max(batch, len(sentences) + 1)  # TEI's /similarity embeds the one to compare with too.
        elif type(prompts) is list and prompts and type(prompts[0]) in (str, list):
            batch = max(batch, len(prompts))
    count = choices * batch
    return min(count, UINT32_MAX) if count > 1 else 0


def _choices(body: Body) -> int:
    nested = body.sampling_params.get("n") if type(body.sampling_params) is dict else None
    counts = map(to_number, (body.n, body.best_of, body.n_cmpl, nested))
    return int(min(max((count for count in counts if count > 1), default=1), UINT32_MAX))


def _chain(pieces: list[bytes], seed: int) -> Prompt:
    """Hashes blocks in a chain. A block ends with its piece or after a step, whatever comes later."""
    hashes, ends, offset = BytesWriter(), BytesWriter(), 0
    for piece in pieces:
        start, size = 0, len(piece)
        if offset + size > UINT32_MAX:
            return Prompt()
        while start < size:
            step = 512 if offset < 2048 else 2048 if offset < 131072 else offset >> 6
            block = piece[start : start + step]
            seed, start, offset = xxh3_64_intdigest(block, seed), start + step, offset + len(block)
            if len(ends) == MAX_BLOCKS * END_BYTES:  # The last block stands for all that is left.
                hashes.truncate(len(hashes) - HASH_BYTES)
                ends.truncate(len(ends) - END_BYTES)
            write_u64_le(hashes, seed)
            write_u32_le(ends, offset)
    return Prompt(hashes.getvalue(), ends.getvalue(), size=offset, generates=True) if offset else Prompt()


def _pieces(body: Body) -> list[bytes]:
    pieces = []
    if tools := body.tools:
        pieces.append(_canonical([_unmarked(tool) for tool in tools] if type(tools) is list else tools))
    if system := body.system or body.instructions:
        pieces.append(f"system:{_text(system)}".encode("utf-8", "surrogatepass"))
    if not (body.messages or body.input):
        return [
            *pieces,
            _plain_prompt(body.prompt or body.text or body.inputs or body.input_ids or body.token_ids),
        ]
    for message in body.messages or messages_of(body.input):
        content = message.content
        text = f"{message.role}:{content if type(content) is str else _text(content)}"
        if message.tool_calls:
            text += _text(message.tool_calls)
        pieces.append(text.encode("utf-8", "surrogatepass"))
    return pieces


def _plain_prompt(prompt: Any, depth: int = 0) -> bytes:
    """Encodes text, token ids, or a batch of either."""
    if type(prompt) is list and prompt:
        if type(prompt[0]) is not int:
            return b"".join([_plain_prompt(each, _deeper(depth)) for each in prompt])
        try:
            return struct.pack(f"<{len(prompt)}I", *prompt)  # Four bytes a token, about as in text.
        except struct.error:
            return _canonical(prompt)
    return _text(prompt).encode("utf-8", "surrogatepass")


def _text(content: Any, depth: int = 0) -> str:
    """Extracts the text of a string, a content part, a tool call, or a list of them."""
    if type(content) is str:
        return content.partition("\n")[2] if content.startswith(BILLING_LINE) else content
    if type(content) is list:
        return "".join([_text(each, _deeper(depth)) for each in content])
    if type(content) is not dict:
        return "" if content is None else str(content)
    kind = str(content.get("type"))
    if kind in _REASONING:
        return ""
    if "text" in content:
        return _text(content["text"], _deeper(depth))
    if any(word in kind for word in _MEDIA):
        return xxh3_64_hexdigest(_canonical(_unmarked(content))).ljust(MEDIA_BYTES)
    call = content["function"] if type(content.get("function")) is dict else content
    if "name" in call:
        arguments = call.get("arguments") or call.get("input")
        return f"{call['name']}({arguments if type(arguments) is str else _canonical(arguments).decode()})"
    if "content" in content or "output" in content:
        return _text(content.get("content") or content.get("output"), _deeper(depth))
    return _canonical(_unmarked(content)).decode()


def _deeper(depth: int) -> int:
    if depth == MAX_DEPTH:
        raise RecursionError
    return depth + 1


def _unmarked(value: Any) -> Any:
    if type(value) is not dict:
        return value
    return {key: item for key, item in value.items() if key not in _CACHE_MARKS and item is not None}


def _canonical(value: Any) -> bytes:
    try:
        return _sorted_json(value)
    except (UnicodeEncodeError, OverflowError):  # It has half a surrogate pair.
        return json.dumps(value, sort_keys=True).encode()


def _conversation(name: Any, metadata: Any) -> str:
    """Finds the name of the conversation. `user` names a person, so it does not count."""
    if not name and type(metadata) is dict:
        name = metadata.get("user_id")
        return name if type(name) is str and "session" in name else ""
    if type(name) is dict:
        name = name.get("id")
    return name if type(name) is str else ""
