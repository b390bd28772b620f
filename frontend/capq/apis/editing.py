"""Writes a changed copy of a request's body. Whatever a change does not name keeps its value."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import Any, Final

import msgspec
from librt.strings import BytesWriter
from msgspec import Raw

from capq.apis import forms
from capq.apis.body import Named
from capq.apis.dialect import UNDECODABLE

_lenient: Final = json.JSONDecoder(strict=False)
_decode_fields: Final = msgspec.json.Decoder(dict[str, Raw]).decode
_encode: Final = msgspec.json.Encoder().encode
_OPENING: Final = re.compile(r"(?:\xef\xbb\xbf)?\s*\{\s*")
_MODEL: Final = re.compile(rb'"model"\s*:\s*("[^"\\]*")')
_decode_model: Final = msgspec.json.Decoder(Named).decode
_SEPARATOR: Final = re.compile(r"\s*[:,]?\s*")


class Edit:
    def __init__(
        self, model: str = "", dropped: tuple[str, ...] = (), added: dict[str, Any] | None = None
    ) -> None:
        self.model = model
        self.dropped = dropped  # With dots between the levels of a nested field.
        self.added = added or {}  # Each replaces the field of its name, but an object is merged into it.

    def __bool__(self) -> bool:
        return bool(self.model or self.dropped or self.added)

    def apply(self, data: bytes) -> bytes:
        """Changes a JSON object or a form. A new model alone changes no other byte."""
        if not (self.dropped or self.added):
            return with_model(data, self.model) if self.model else data
        fields = raw_fields(data)
        _add(fields, self.added)
        if self.model:
            fields["model"] = _raw(self.model)
        for path in self.dropped:
            _drop(fields, path.split("."))
        return _join(fields)


def load_leniently(data: bytes) -> Any:
    """Decodes what engines take: half an emoji, NaN, a byte-order mark or UTF-16. Raises ValueError."""
    return _lenient.decode(data.decode(json.detect_encoding(data), "replace"))


def raw_fields(data: bytes) -> dict[str, bytes]:
    """Splits a JSON object into its fields' texts, without building their values if it is well-formed."""
    try:
        return {name: bytes(value) for name, value in _decode_fields(data).items()}
    except UNDECODABLE:
        return {name: json.dumps(value).encode() for name, value in load_leniently(data).items()}


def with_model(body: bytes, model: str) -> bytes:
    """Changes the top-level `model` of a JSON object or a form, and no other byte."""
    if first := _MODEL.search(body):  # It is nearly always the one, and a quick decode shows if it was.
        changed = b"".join((body[: first.start(1)], _raw(model), body[first.end(1) :]))
        with suppress(*UNDECODABLE):
            if _decode_model(changed).model == model:
                return changed if _decode_model(body).model != model else body
    text = body.decode("latin-1")  # This keeps the offsets the same in both.
    if not (opening := _OPENING.match(text)):
        span = forms.model_span(body)
        return body[: span.start] + model.encode() + body[span.stop :] if span else body
    at, span = opening.end(), None
    try:
        while text.startswith('"', at):
            key, at = _lenient.raw_decode(text, at)
            start = _skip_separator(text, at)
            _, end = _lenient.raw_decode(text, start)
            at = _skip_separator(text, end)
            if key == "model":
                span = slice(start, end)  # Of repeated keys, the last counts.
    except ValueError:
        pass  # The engine will say what is wrong with the rest.
    return body[: span.start] + _raw(model) + body[span.stop :] if span else body


def _skip_separator(text: str, at: int) -> int:
    match = _SEPARATOR.match(text, at)
    return match.end() if match else at


def _add(fields: dict[str, bytes], added: dict[str, Any]) -> None:
    for name, value in added.items():
        if type(value) is dict and fields.get(name, b"").startswith(b"{"):
            _add(inner := raw_fields(fields[name]), value)
            fields[name] = _join(inner)
        else:
            fields[name] = _raw(value)


def _drop(fields: dict[str, bytes], path: list[str]) -> None:
    name, *rest = path
    if not rest:
        fields.pop(name, None)
    elif fields.get(name, b"").startswith(b"{"):
        inner = raw_fields(fields[name])
        _drop(inner, rest)
        fields[name] = _join(inner)


def _join(fields: dict[str, bytes]) -> bytes:
    joined = BytesWriter()
    for name, value in fields.items():
        joined.write(b"," if len(joined) else b"{")
        joined.write(_raw(name))
        joined.write(b":")
        joined.write(value)
    joined.write(b"}" if fields else b"{}")
    return joined.getvalue()


def _raw(value: object) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:  # It has half a surrogate pair.
        return json.dumps(value).encode()
