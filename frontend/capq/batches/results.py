"""Writes the lines of the output file and the error file, and reads back those that were saved."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import msgspec
from msgspec import Struct

from capq.batches.layout import Batch, Result, Tokens
from capq.batches.store import BatchStore


class _Details(Struct):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(Struct):
    """The Responses API says input and output, and the others prompt and completion."""

    prompt_tokens: int | None = None
    input_tokens: int | None = None
    completion_tokens: int | None = None
    output_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    input_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


class _Answer(Struct):
    usage: _Usage | None = None


def request_id(batch: Batch, index: int) -> str:
    return f"batch_req_{batch.id[-16:]}_{index}"


def answered(batch: Batch, index: int, custom_id: str, status: int, body: bytes) -> Result:
    document: object
    decoded = body.decode(errors="replace")  # One bad byte would make the whole file unreadable.
    try:  # A server may indent its JSON, and a result must be one line.
        document = msgspec.Raw(msgspec.json.format(decoded, indent=-1))
    except (ValueError, RecursionError):
        document = decoded
    response = {"status_code": status, "request_id": request_id(batch, index), "body": document}
    text = _line(batch, index, custom_id, response, None)
    return Result(index, 200 <= status < 300, _tokens_in(body), text)


def unanswered(batch: Batch, index: int, custom_id: str, code: str, message: str) -> Result:
    text = _line(batch, index, custom_id, None, {"code": code, "message": message})
    return Result(index, False, Tokens(), text)


def saved(store: BatchStore, batch: Batch) -> Iterator[Result]:
    """Gives each line's result once, though two workers may have saved one."""
    folder, seen = f"work/{batch.path}/results", set[int]()
    for name in store.under(folder):
        for result in store.load(f"{folder}/{name}", list[Result]) or ():
            if result.index not in seen:
                seen.add(result.index)
                yield result


def _line(batch: Batch, index: int, custom_id: str, response: object, error: object) -> bytes:
    line = {"id": request_id(batch, index), "custom_id": custom_id, "response": response, "error": error}
    return msgspec.json.encode(line) + b"\n"


def _tokens_in(body: bytes) -> Tokens:
    with suppress(ValueError, RecursionError):
        if usage := msgspec.json.decode(body, type=_Answer).usage:
            counts = (
                usage.prompt_tokens or usage.input_tokens,
                (usage.prompt_tokens_details or usage.input_tokens_details or _Details()).cached_tokens,
                usage.completion_tokens or usage.output_tokens,
                (
                    usage.completion_tokens_details or usage.output_tokens_details or _Details()
                ).reasoning_tokens,
            )
            return Tokens(*(count if count and 0 < count < 1 << 32 else 0 for count in counts))
    return Tokens()
