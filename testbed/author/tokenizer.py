"""A tokenizer of bytes, which takes the longest piece that it knows.

It has the traps of a real one. A text that is cut inside " baked" or ".\\n\\n" has other tokens than the
whole had, and one character may take two tokens.
"""

import re

_pieces = [bytes([byte]) for byte in range(256)]


def _token(piece):
    data = piece.encode() if isinstance(piece, str) else piece
    if data not in _pieces:
        _pieces.append(data)
    return _pieces.index(data)


def _tokens(*pieces):
    return tuple(map(_token, pieces))


SYSTEM, USER, ASSISTANT, TOOL, TOOLS, END = _tokens(
    "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>", "<|tools|>", "<|end|>"
)
THINK, END_THINK, CALL, END_CALL = _tokens("<think>", "</think>", "<tool_call>", "</tool_call>")
OPEN_JSON, CLOSE_JSON = _tokens('{"q":"', '"}')
TOOL_NAMES = _tokens("look_up", "weigh")
FIRST_WORDS = _tokens("Bread", "The", "Salt", "Über")
WORDS = _tokens(" is", " bake", " baked", " baker", " oven", " the", " in", " café", " 麦", " error")
ENDINGS = _tokens(".", ",", "ish", "[]", "{}")
BREAKS = _tokens(".\n\n", "\n", "\n  ")
HALF_EMOJI, REST_OF_EMOJI = _tokens(" 🍞".encode()[:3], "🍞".encode()[2:])
_tokens("Bre", "\n\n", " ba")  # The model never writes these, but a text that was cut ends in them.

_IDS = {piece: token for token, piece in enumerate(_pieces)}
_LONGEST_FIRST = sorted(_pieces[256:], key=len, reverse=True)
_split = re.compile(b"|".join([*map(re.escape, _LONGEST_FIRST), b"."]), re.DOTALL).findall


def encode(text):
    return [_IDS[piece] for piece in _split(text.encode())]


def bytes_of(token):
    return _pieces[token]


def decode(tokens):
    return b"".join(map(bytes_of, tokens)).decode(errors="replace")
