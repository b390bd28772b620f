"""Reads a request's body for routing. It also writes the changed copy that a replica may get."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from operator import attrgetter
from typing import Any, Final

import msgspec

from capq.apis import forms
from capq.apis.body import Body, body_of, model_name, to_number
from capq.apis.dialect import UNDECODABLE
from capq.apis.editing import Edit, load_leniently, raw_fields
from capq.apis.errors import HttpError
from capq.apis.outline import Gap, Opaque, Outline
from capq.apis.prompts import count_sequences, describe
from capq.apis.rewriting import Rewrite, Rewritten
from capq.engines import ENGINES
from capq.protocol.acquires import Prompt
from capq.protocol.keys import key_of
from capq.protocol.messages import UINT32_MAX

# Parsing costs time and memory by the value, not by the byte. Past this, a prompt is not hashed.
MAX_JSON_VALUES: Final = 1 << 20
# Hashing a prompt takes several times its size. From this size on, only a body's outline is parsed.
LONG_BODY_BYTES: Final = 32 << 20

# Zeros and a byte-order mark may come first, since Python reads JSON in UTF-16 and UTF-32 too.
_OBJECT_START: Final = re.compile(rb"[\s\x00\xef\xbb\xbf\xfe\xff]*+\{")
_UNSAFE_PATHS: Final = {path: path.split(".") for engine in ENGINES for path in engine.unsafe_fields}
_UNSAFE_ROOTS: Final = sorted({root for root, *_ in _UNSAFE_PATHS.values()})
_unsafe_roots: Final = attrgetter(*_UNSAFE_ROOTS)
_MODEL_FIELDS: Final = {name for engine in ENGINES for name in engine.model_fields}
_ADAPTER_FIELDS: Final = [engine.adapter_field for engine in ENGINES if engine.adapter_field]
_PROMPT_FIELDS: Final = Body.__struct_fields__[Body.__struct_fields__.index("tools") :]
_BATCH_FIELDS: Final = _PROMPT_FIELDS[_PROMPT_FIELDS.index("messages") :]
_Checked = msgspec.defstruct("Checked", [(name, Any, None) for name in _UNSAFE_ROOTS], bases=(Body,))
_Skimmed = msgspec.defstruct(
    "Skimmed", [(name, Any, None) for name in _Checked.__struct_fields__ if name not in _PROMPT_FIELDS]
)
_decode: Final = msgspec.json.Decoder(_Checked).decode
_skim: Final = msgspec.json.Decoder(_Skimmed).decode


class BodyQuery:
    """What is wanted of a body."""

    def __init__(
        self,
        generates: bool = False,
        salt: int = 0,
        encoding: bytes = b"",
        model: str = "",
        edit: Edit | None = None,
        rewrite: Rewrite | None = None,
    ) -> None:
        self.generates = generates  # Its prompt is to be hashed,
        self.salt = salt  # with this.
        self.encoding = encoding  # Its Content-Encoding, which `LargeBodies` undoes.
        self.model = model  # Its prompt is hashed as one for this model, and not for the one that it names.
        self.edit = edit  # With it, only the edited copy is wanted,
        self.rewrite = rewrite  # and with this, only the rewritten one.
        self.identifies = False  # Its prompt is to have its `identity`.
        self.route = ""  # It tells which fields limit the answer.


class BodySummary:
    """All that admission needs to know of a body."""

    def __init__(
        self,
        size: int = 0,
        model: str = "",
        is_readable: bool = False,
        *,
        is_opaque: bool = False,
        edited: bytes = b"",
    ) -> None:
        self.size = size
        self.model = model
        self.is_readable = is_readable  # It is JSON or a form, so an empty `model` means that it names none.
        self.is_json = False
        self.is_well_formed = False
        self.is_opaque = is_opaque  # capq could not read it, though an engine might.
        self.prompt: Prompt | None = None  # For a generation request in JSON.
        self.sequences = 0
        self.pin = 0  # The key of something stored that it names.
        self.stream: bool | None = None
        self.wants_usage = False
        self.is_background = False
        self.may_be_deterministic = False
        self.ends_by_token = False  # It has no stop string, and does not ask to see its last token.
        self.offers_tools = False
        self.priority: float | None = None  # NaN if it is no number.
        self.cache_salt = ""  # The hash of the client's own.
        self.unsafe_fields: tuple[str, ...] = ()
        self.other_names: tuple[tuple[str, str], ...] = ()  # Each is a field, and the model or adapter in it.
        self.has_second_model = False  # It is a form that repeats the field. Servers differ on which counts.
        self.edited = edited  # The body after the query's edit, and no longer compressed.
        self.gaps: tuple[Gap, ...] = ()  # What `edited` lacks of a long body. `outline.fill` puts it back.
        self.rewritten: Rewritten | None = None

    def of_copy(self, size: int) -> BodySummary:
        """Describes a rewritten copy, as far as rendering and resuming need that."""
        copy = BodySummary(size, self.model, True)
        copy.is_json = copy.is_well_formed = True
        copy.stream, copy.wants_usage, copy.offers_tools = self.stream, self.wants_usage, self.offers_tools
        copy.may_be_deterministic, copy.ends_by_token = self.may_be_deterministic, self.ends_by_token
        copy.priority, copy.cache_salt, copy.unsafe_fields = (
            self.priority,
            self.cache_salt,
            self.unsafe_fields,
        )
        return copy


def summarize(data: bytes, query: BodyQuery) -> BodySummary:
    """Reads a body that is not compressed, or the start of one. Raises HttpError."""
    try:
        if query.rewrite is not None:
            summary = BodySummary()
            summary.rewritten = query.rewrite.apply(data)
            return summary
        return _summarize(data, query) if query.edit is None else BodySummary(edited=query.edit.apply(data))
    except Opaque:
        return BodySummary(len(data), is_opaque=True)
    except RecursionError:
        raise HttpError(400, "json_too_deep", "the body's JSON is nested too deeply") from None


def summarize_long(chunks: Iterable[bytes], query: BodyQuery) -> BodySummary:
    """Does the same from the body's outline, so its prompt has a size and no hashes."""
    try:
        outline = Outline(chunks)
    except Opaque:
        return BodySummary(LONG_BODY_BYTES, is_opaque=True)
    text, gaps = bytes(outline.text), outline.gaps
    summary = summarize(text, query)
    summary.size, summary.gaps = outline.size, tuple(gaps)
    if query.edit is not None and not text:  # It is neither JSON nor a form.
        return BodySummary(outline.size, is_opaque=True)
    if forms.delimiter_of(text) or not (gaps and (summary.is_json or summary.edited)):
        return summary
    by_mark = {gap.mark: gap for gap in gaps}
    left_out = {name: by_mark[value] for name, value in raw_fields(text).items() if value in by_mark}
    if not left_out.keys().isdisjoint(_Skimmed.__struct_fields__):  # An unsafe field could hide in one.
        return BodySummary(outline.size, is_opaque=True)
    of_prompt = [gap for name, gap in left_out.items() if name in _PROMPT_FIELDS]
    batch = max((gap.items for name, gap in left_out.items() if name in _BATCH_FIELDS), default=0)
    summary.is_well_formed = False  # Nobody has checked what was left out.
    if prompt := summary.prompt:
        size = prompt.size + sum(gap.end - gap.start - gap.media_bytes for gap in of_prompt)
        prompt.block_hashes, prompt.block_ends, prompt.size = b"", b"", min(size, UINT32_MAX)
        prompt.sequences = min(max(prompt.sequences, 1) * batch, UINT32_MAX) or prompt.sequences
    else:
        summary.sequences = batch or summary.sequences
    return summary


def _summarize(data: bytes, query: BodyQuery) -> BodySummary:
    if forms.delimiter_of(data):
        span = forms.model_span(data)
        form = BodySummary(len(data), model_name(data[span].decode(errors="replace")) if span else "", True)
        form.has_second_model = span is not None and forms.model_span(data, span.stop) is not None
        return form
    body, unsafe_fields, is_well_formed = parse(data)
    if body is None:
        return BodySummary(len(data))
    summary, options = BodySummary(len(data), model_name(body.model), True), body.stream_options
    summary.is_json, summary.is_well_formed, summary.unsafe_fields = True, is_well_formed, unsafe_fields
    if query.generates:
        model = query.model or summary.model
        summary.prompt = describe(body, model, query.salt, route=query.route, identifies=query.identifies)
    else:
        summary.sequences = count_sequences(body)
    summary.pin = key_of(name) if type(name := body.previous_response_id or body.input_file_id) is str else 0
    summary.stream = None if body.stream is None else _is_true(body.stream)
    summary.wants_usage = type(options) is dict and _is_true(options.get("include_usage"))
    summary.is_background = body.background is not None and _is_true(body.background)
    summary.may_be_deterministic = (
        body.temperature == 0 or body.top_k == 1 or body.seed is not None or body.options is not None
    )
    summary.ends_by_token = not (body.stop or body.stop_sequences or body.include_stop_str_in_output)
    summary.other_names = _other_names(body, data)
    summary.offers_tools = bool(body.tools)
    summary.priority = None if body.priority is None else to_number(body.priority)
    summary.cache_salt = sha256(ascii(body.cache_salt).encode()).hexdigest() if body.cache_salt else ""
    return summary


def parse(data: bytes) -> tuple[Body | None, tuple[str, ...], bool]:
    """Gives the JSON object if it is one, its unsafe fields, and whether any engine would take it as JSON.

    Raises `Opaque`, or RecursionError past the interpreter's nesting limit.
    """
    is_huge = _is_huge(data)
    try:
        if not is_huge:
            checked: Any = _decode(data)
            if _unsafe_roots(checked).count(None) == len(_UNSAFE_ROOTS):
                return checked, (), True
            return checked, _unsafe_fields(msgspec.structs.asdict(checked)), True
        document = msgspec.structs.asdict(_skim(data))
    except UNDECODABLE:
        if not _OBJECT_START.match(data):
            return None, (), False
        if is_huge:
            raise Opaque from None
        try:
            document = load_leniently(data)
        except ValueError:
            return None, (), False
    return (
        (body_of(document), _unsafe_fields(document), is_huge)
        if type(document) is dict
        else (None, (), False)
    )


def _is_huge(data: bytes) -> bool:
    return len(data) > 2 * MAX_JSON_VALUES and sum(map(data.count, b",[{")) > MAX_JSON_VALUES


def _other_names(body: Body, data: bytes) -> tuple[tuple[str, str], ...]:
    """Reads the fields besides `model` in which some engine would find a model or an adapter."""
    names = [(key, value) for key in _ADAPTER_FIELDS if (value := getattr(body, key))]
    if not (body.model or _is_huge(data)):
        with suppress(ValueError):
            texts = ((key, raw) for key, raw in raw_fields(data).items() if raw.startswith(b'"'))
            names += [(key, load_leniently(raw)) for key, raw in texts if key.lower() in _MODEL_FIELDS]
    return tuple((key, name) for key, value in names if (name := model_name(value))) if names else ()


def _unsafe_fields(document: dict[str, Any]) -> tuple[str, ...]:
    return tuple(path for path, names in _UNSAFE_PATHS.items() if _has(document, names))


def _has(value: Any, names: list[str]) -> bool:
    for name in names:
        value = value.get(name) if type(value) is dict else None
    return value is not None


def _is_true(value: Any) -> bool:
    """Reads a flag as pydantic does, since engines would take `1` or `"yes"` too."""
    return (
        value is True
        or value == 1
        or (type(value) is str and value.lower() in ("1", "on", "t", "true", "y", "yes"))
    )
