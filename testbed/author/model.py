"""The toy model. It cannot tell its prompt from its own output, so it continues any text exactly.

It writes only what the tokenizer would split in the same way again. A real model nearly always does.
"""

import zlib
from typing import NamedTuple

from testbed.author import tokenizer as t

_PROSE = (*t.WORDS, *t.WORDS, *t.ENDINGS, *t.BREAKS, t.HALF_EMOJI)
_MARKS = (t.ASSISTANT, t.THINK, t.END_THINK, t.CALL, t.END_CALL, t.END)
_WRITTEN = frozenset((*_PROSE, *t.FIRST_WORDS, *t.TOOL_NAMES, t.REST_OF_EMOJI, t.OPEN_JSON, t.CLOSE_JSON))
_MODULUS = (1 << 61) - 1


class Context(NamedTuple):
    """All that the model knows of the tokens so far."""

    digest: int
    mark: int = t.END  # The last token that opened or closed a part of an answer.
    length: int = 0  # Tokens since the last one that only a prompt or a mark has.
    last: int = t.END
    has_tools: bool = False

    def after(self, token):
        return Context(
            (self.digest * 0x9E3779B97F4A7C15 + (self.digest >> 29) + token + 1) % _MODULUS,
            token if token in _MARKS else self.mark,
            self.length + 1 if token in _WRITTEN else 0,
            token,
            self.has_tools or token == t.TOOLS,
        )

    def roll(self, sides, which=0):
        """Gives a number below `sides` that follows from all the tokens. Each `which` has its own."""
        return (self.digest * 0xD6E8FEB86659FD93 % _MODULUS >> 12 * which) % sides

    def two_of(self, tokens):
        first = self.roll(len(tokens), 1)
        return tokens[first], tokens[(first + 1 + self.roll(len(tokens) - 1, 2)) % len(tokens)]


def context_of(model, prompt):
    """Reads a prompt. Models with different names write different texts."""
    context = Context(zlib.crc32(model.encode()))
    for token in prompt:
        context = context.after(token)
    return context


def next_tokens(context, *, thinks):
    """Gives the one or two tokens that may follow, the likelier first."""
    mark, length, last = context.mark, context.length, context.last
    if last == t.HALF_EMOJI:
        return (t.REST_OF_EMOJI,)
    if last == t.ASSISTANT and thinks:
        return (t.THINK,)
    if last == t.END_CALL:
        return (t.END,)
    if mark == t.CALL:
        return _next_in_call(context)
    if last in (t.ASSISTANT, t.THINK, t.END_THINK) or last in t.BREAKS:
        return context.two_of(t.FIRST_WORDS)
    if mark == t.THINK:
        return (t.END_THINK,) if length >= 3 + context.roll(4) else context.two_of(t.WORDS)
    if length >= 20 or (length >= 4 and context.roll(7) == 0):
        return (t.CALL,) if context.has_tools and context.roll(2, 3) else (t.END,)
    return context.two_of(_PROSE if length else t.WORDS)


def next_tokens_in_json(context, written):
    """Gives the same under a grammar, which knows only the output and so always starts at its start."""
    if not written:
        return (t.OPEN_JSON,)
    if written[-1] == t.CLOSE_JSON:
        return (t.END,)
    return (t.CLOSE_JSON,) if len(written) >= 4 + context.roll(8) else context.two_of(t.WORDS)


def _next_in_call(context):
    if context.length == 0:
        return t.TOOL_NAMES
    fixed = {1: t.OPEN_JSON, 4: t.CLOSE_JSON}
    if context.length in (2, 3):
        return context.two_of(t.WORDS)
    return (fixed.get(context.length, t.END_CALL),)
