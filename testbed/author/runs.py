"""One generation, token by token. It is all that an engine does between its model and its API."""

import zlib
from copy import copy

from msgspec import Struct

from testbed.author import tokenizer as t
from testbed.author.model import Context, next_tokens, next_tokens_in_json
from testbed.author.orders import Order

LIKELIER = 0.8  # The chance of the likelier of two tokens.


class Habits(Struct, frozen=True):
    """What a run depends on, besides its order."""

    thinks: bool = False
    parses_reasoning: bool = True  # Without a parser, a thought is part of the text.
    swallows_brackets: bool = False  # Its tool parser takes output that starts with [ or { for a call.


class Run(Struct):
    """A generation so far. It never changes, so that a search can branch from it."""

    order: Order
    habits: Habits
    context: Context
    tokens: tuple[int, ...] = ()
    part: int = t.END  # The token that opened the part that is being written, if that is not the text.
    thought: str = ""
    raw_text: bytes = b""
    tool: str = ""
    arguments: str = ""
    has_whole_call: bool = False
    finish: str = ""  # In the words of OpenAI's chat.
    stop_string: str | None = None

    @property
    def reasoning(self):
        return "" if self.order.hides_reasoning else self.thought

    @property
    def text(self):
        """The text that a client may see. The end is held back while it could still become a stop string."""
        text = self.raw_text.removesuffix(t.bytes_of(t.HALF_EMOJI)).decode(errors="replace")
        if self.habits.swallows_brackets and self.order.has_tools and text.startswith(("[", "{")):
            return ""
        if self.stop_string:
            return text[: text.index(self.stop_string)]
        if self.finish or self.part == t.CALL or not self.order.stop_strings:
            return text
        return text[: max(0, len(text) + 1 - max(map(len, self.order.stop_strings)))]

    @property
    def usage(self):
        return len(self.order.prompt), len(self.tokens)

    def choices(self):
        """Gives the tokens that may come next, the likelier first."""
        order = self.order
        if order.is_json:
            choices = next_tokens_in_json(self.context, self.tokens)
        else:
            choices = next_tokens(self.context, thinks=self.habits.thinks)
        if order.is_penalized:  # Penalties count the output, and never the prompt.
            choices = sorted(choices, key=self.tokens.count)
        if order.is_greedy:
            return choices[:1]
        if order.seed is not None:  # A seed's numbers start again with each request.
            return [_pick(choices, zlib.crc32(b"%d %d" % (order.seed, len(self.tokens))) / 2**32)]
        return choices

    def after(self, token):
        run = copy(self)
        run.context, run.tokens = self.context.after(token), (*self.tokens, token)
        run._parse(token)
        if not run.finish and len(run.tokens) >= run.order.limit:
            run.finish = "length"
        return run

    def steps(self, random):
        """Yields the run after each further token, until it has finished."""
        run = self
        while not run.finish:
            yield (run := run.after(_pick(run.choices(), random.random())))

    def search(self, is_promising):
        """Yields every run that can grow from this one through runs that are all promising."""
        runs = [self]
        while runs:
            yield (run := runs.pop())
            if not run.finish:
                runs += filter(is_promising, map(run.after, run.choices()))

    def _parse(self, token):
        piece = t.bytes_of(token)
        if token == t.END:
            self.finish = "tool_calls" if self.tool else "stop"
        elif token == t.CALL or (token == t.THINK and self.habits.parses_reasoning):
            self.part = token
        elif self.part == t.THINK:
            if token == t.END_THINK:
                self.part = t.END
            else:
                self.thought += piece.decode()
        elif self.part != t.CALL:
            self.raw_text += piece
            found = [each for each in self.order.stop_strings if each.encode() in self.raw_text]
            if found:
                self.finish, self.stop_string = "stop", found[0]
        elif token == t.END_CALL:
            self.has_whole_call = True
        elif self.tool:
            self.arguments += piece.decode()
        else:
            self.tool = piece.decode()


def _pick(choices, number):
    return choices[0] if number < LIKELIER else choices[-1]
