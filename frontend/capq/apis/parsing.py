"""Reads a request's body for routing. The replica gets the client's own bytes, but for an alias."""

from __future__ import annotations

import json
import re

import msgspec

from capq.apis.body import Body, body_of, model_name
from capq.apis.errors import HttpError
from capq.apis.prompts import describe
from capq.protocol.acquires import Prompt

# Parsing costs time and memory by the value, not by the byte. Past this it would stall other streams.
MAX_JSON_VALUES = 1 << 20

_BYTES_OF_MOST_VALUES = 2 * MAX_JSON_VALUES
_decode = msgspec.json.Decoder(Body).decode
_lenient = json.JSONDecoder(strict=False)
_FORM_MODEL = re.compile(rb'; ?name="?model"?\r\n(?:[^\r\n]{1,200}\r\n){0,4}\r\n([^\r\n]{1,1024})\r\n')
_JSON_MODEL = re.compile(rb'"model"\s{0,16}:\s{0,16}"([^"\\]{1,1024})"')
_OPENING = re.compile(r"(?:\xef\xbb\xbf)?\s*\{\s*")
_SEPARATOR = re.compile(r"\s*[:,]?\s*")


class BodySummary(msgspec.Struct, gc=False):
    """All that routing needs to know of a body."""

    size: int = 0
    model: str = ""
    prompt: Prompt | None = None  # For a generation request whose JSON could be read.
    is_json: bool = False
    is_well_formed: bool = False
    rewritten: bytes = b""  # The body with another model's name, if that was asked for.


def summarize(data: bytes, generates: bool, salt: int, new_model: str = "") -> BodySummary:
    """Reads a body, or the start of one. Raises HttpError."""
    try:
        body, is_well_formed = parse(data)
        model = new_model or (guess_model(data) if body is None else model_name(body.model))
        prompt = describe(body, model, salt) if generates and body is not None else None
        rewritten = with_model(data, new_model) if new_model else b""
    except RecursionError:
        raise HttpError(400, "json_too_deep", "the body's JSON is nested too deeply") from None
    return BodySummary(len(data), model, prompt, body is not None, is_well_formed, rewritten)


def parse(data: bytes) -> tuple[Body | None, bool]:
    """Returns the JSON object, if it is one, and whether it is so well-formed that any engine takes it.

    Raises RecursionError past the interpreter's nesting limit.
    """
    if len(data) > _BYTES_OF_MOST_VALUES and data.count(b",") > MAX_JSON_VALUES:
        return None, False
    try:
        return _decode(data), True
    except (msgspec.MsgspecError, UnicodeDecodeError):
        return _parse_leniently(data), False


def _parse_leniently(data: bytes) -> Body | None:
    """Takes what most engines take: half an emoji, NaN, or a byte-order mark."""
    if not _OPENING.match(data[:256].decode("latin-1")):
        return None
    try:
        return body_of(_lenient.decode(data.decode("utf-8-sig", "replace")))
    except ValueError:
        return None


def guess_model(body: bytes) -> str:
    """Finds the model in a form, or in JSON that could not be parsed whole."""
    for part in (body[: 1 << 16], body[-(1 << 16) :]):
        if match := _FORM_MODEL.search(part) or _JSON_MODEL.search(part):
            return match[1].decode(errors="replace")
    return ""


def with_model(body: bytes, model: str) -> bytes:
    """Changes the top-level `model` of a JSON object or a form, and no other byte."""
    text = body.decode("latin-1")  # so that offsets are the same in both
    if not (opening := _OPENING.match(text)):
        field = _FORM_MODEL.search(body)
        return body[: field.start(1)] + model.encode() + body[field.end(1) :] if field else body
    at, span = opening.end(), None
    try:
        while text.startswith('"', at):
            key, at = _lenient.raw_decode(text, at)
            start = _skip_separator(text, at)
            _, end = _lenient.raw_decode(text, start)
            at = _skip_separator(text, end)
            if key == "model":
                span = start, end  # of repeated keys, the last counts
    except ValueError:
        pass  # the engine will say what is wrong with the rest
    return body[: span[0]] + json.dumps(model).encode() + body[span[1] :] if span else body


def _skip_separator(text: str, at: int) -> int:
    match = _SEPARATOR.match(text, at)
    return match.end() if match else at
