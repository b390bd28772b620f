"""Reads the token counts near the end of an answer, however its engine spells them."""

from __future__ import annotations

import re

from capq.client.prompts import UINT32_MAX
from capq.client.session import Usage
from capq.frontend.endpoints import Api

USAGE_KEY = b'"usage"'

_COUNT = re.compile(
    rb'"(\w+_tokens|cache_n|prompt_n|predicted_n|prompt_eval_count|eval_count)":\s*(\d{1,12})'
)
_COUNT_ENDING = re.compile(rb'_(?:tokens|n|count)"')  # its literal start makes it far quicker to search for


def read_usage(text: bytes | bytearray, api: Api, is_stream: bool, events: int) -> Usage:
    """`events` stand for the output if nothing counts it.

    A tool call's arguments may be plain JSON with keys like these, but the real counts come after them.
    """
    start = 0 if is_stream else max(0, text.rfind(USAGE_KEY))
    if (first := _COUNT_ENDING.search(text, start)) is None:
        return 0, 0, events
    count = {name: int(number) for name, number in _COUNT.findall(text, max(start, first.start() - 32))}.get
    if api is Api.OLLAMA and count(b"eval_count") is not None:
        prompt, cached, output = count(b"prompt_eval_count", 0), 0, count(b"eval_count", 0)
    else:
        cached = count(b"cached_tokens") or count(b"cache_read_input_tokens") or count(b"cache_n", 0)
        prompt = count(b"prompt_tokens") or count(b"input_tokens") or count(b"prompt_eval_count", 0)
        if api is Api.ANTHROPIC or not prompt:  # these leave the cached part out
            prompt = (prompt or count(b"prompt_n", 0)) + cached + count(b"cache_creation_input_tokens", 0)
        output = count(b"completion_tokens") or count(b"output_tokens") or count(b"predicted_n", events)
    return min(prompt, UINT32_MAX), min(cached, prompt, UINT32_MAX), min(output, UINT32_MAX)
