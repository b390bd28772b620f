"""Turns pydantic's errors into one line for each problem: the place, the key and the likely fix."""

from __future__ import annotations

from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from capq.config.document import Document, Key, dotted
from capq.config.pools import PoolConfig
from capq.config.schema import Config

MAX_PROBLEMS = 5

# The keys whose values no message shows. The last two are the forwarder's.
SECRETS = {
    "api_key",
    "store",
    "token",
    "headers",
    "proxy",
    "read_token",
    "keys",
    "key_hashes",
    "cache_salt",
    "password",
    "default_callback_url",
    "log_sink",
}
_EXPECTED = {
    "int_parsing": "a whole number",
    "int_type": "a whole number",
    "float_parsing": "a number",
    "float_type": "a number",
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "string_type": "one text value",
    "tuple_type": "a list, with a `- ` before each item",
    "dict_type": "indented `name: value` lines",
    "model_type": "indented `key: value` lines",
}


def explain(error: ValidationError, document: Document, schema: type[BaseModel] = Config) -> str:
    problems: dict[tuple[str, str], str] = {}  # The cause, by key and origin.
    for detail in sorted(error.errors(), key=lambda each: each["loc"][:1] != ("defaults",)):
        key = tuple(name for name in detail["loc"] if name != "[key]")
        key = getattr(detail.get("ctx", {}).get("error"), "key", key)  # See `schema._ProblemAt`.
        if key[:1] == ("pools",) and any(seen == dotted(("defaults", *key[2:])) for seen, _ in problems):
            continue  # Every pool inherits a mistake in `defaults`, which is reported only once.
        problems[dotted(key), document.origin(key)] = _cause(detail, key, schema)
    lines = [": ".join(filter(None, (origin, key, cause))) for (key, origin), cause in problems.items()]
    more = [f"and {len(lines) - MAX_PROBLEMS} more"] if len(lines) > MAX_PROBLEMS else []
    return "\n".join(lines[:MAX_PROBLEMS] + more)


def _cause(detail: ErrorDetails, key: Key, schema: type[BaseModel]) -> str:
    kind, value = detail["type"], detail["input"]
    if kind == "extra_forbidden":
        return f"unknown key; {_suggestion(key, schema)}"
    if kind == "missing":
        return "this key is required"
    if kind == "too_long":
        return f"expected at most {detail['ctx']['max_length']:,} entries"
    if kind == "value_error":
        return detail["msg"].removeprefix("Value error, ")
    expected = _EXPECTED.get(kind) or detail["msg"].removeprefix("Input should be ")
    if kind == "model_type" and (section := _section_at(key, schema)):
        example = "replicas" if section is PoolConfig else next(iter(section.model_fields))
        expected += f" such as `{example}:`"
    is_safe = isinstance(value, str) and SECRETS.isdisjoint(key) and kind not in ("dict_type", "model_type")
    shown = f", not {value[:60]!r}" if is_safe else ""
    is_sentence = not expected[:1].islower() and not expected.startswith("'")
    return expected + shown if is_sentence else f"expected {expected}{shown}"


def _suggestion(key: Key, schema: type[BaseModel]) -> str:
    name = str(key[-1]).lower().replace("-", "_")
    section = _section_at(key[:-1], schema)
    siblings = list(section.model_fields) if section else []
    elsewhere = [path for path in _all_keys(schema, "") if path.rpartition(".")[2] == name]
    if close := get_close_matches(name, siblings, n=1, cutoff=0.75 if elsewhere else 0.6):
        return f"did you mean `{close[0]}`?"
    if elsewhere:
        return f"did you mean {' or '.join(f'`{path}`' for path in sorted(elsewhere, key=len)[:3])}?"
    return f"the keys here are {', '.join(siblings)}"


def _section_at(key: Key, schema: type[BaseModel]) -> type[BaseModel] | None:
    section: type[BaseModel] | None = schema
    names = iter(key)
    for name in names:
        if section is None or name not in section.model_fields:
            return None
        annotation = section.model_fields[str(name)].annotation
        section = section_in(annotation)
        if get_origin(annotation) in (dict, tuple):
            next(names, None)  # This skips a pool's name or a list's index.
    return section


def section_in(annotation: Any) -> type[BaseModel] | None:
    candidates = (annotation, *get_args(annotation))
    return next((each for each in candidates if isinstance(each, type) and issubclass(each, BaseModel)), None)


def _all_keys(section: type[BaseModel], prefix: str) -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        if inner := section_in(field.annotation):
            wildcard = "*." if get_origin(field.annotation) in (dict, tuple) else ""
            yield from _all_keys(inner, f"{prefix}{name}.{wildcard}")
