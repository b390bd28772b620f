"""A toy model server without I/O, whose answers can be checked.

Each token that it writes depends on every token before it. So a prompt that is wrong by one token gives
another text, and `Author.runs_like` can tell whether one run could have written an answer.

    author = Author("vllm")
    reply = author.reply("POST", CHAT, json.dumps(request_for(CHAT, Wish(limit=8))))
    answer = read_answer(CHAT, b"".join(reply.frames()), is_stream=True)

tokenizer.py  bytes to tokens, and back
model.py      which tokens may come next
templates.py  a chat as a prompt, in four ways
requests.py   one request in the words of each API
orders.py     what a request of each API asks for
runs.py       one generation: sampling, limits, stop strings and parsers
writers.py    a run as the events of each API, as each engine gives them
readers.py    those events as an answer, with their form checked
server.py     the routes
"""

from testbed.author.orders import (
    CHAT,
    COMPLETIONS,
    LLAMA_CPP,
    MESSAGES,
    OLLAMA,
    OLLAMA_CHAT,
    OLLAMA_GENERATE,
    RESPONSES,
    SGLANG,
    VLLM,
)
from testbed.author.readers import Answer, Malformed, read_answer
from testbed.author.requests import Wish, request_for
from testbed.author.server import Author, Reply

__all__ = [
    "CHAT",
    "COMPLETIONS",
    "LLAMA_CPP",
    "MESSAGES",
    "OLLAMA",
    "OLLAMA_CHAT",
    "OLLAMA_GENERATE",
    "RESPONSES",
    "SGLANG",
    "VLLM",
    "Answer",
    "Author",
    "Malformed",
    "Reply",
    "Wish",
    "read_answer",
    "request_for",
]
