"""Reads JSON into the nodes that the YAML parser makes, so that both forms get the same checks and messages.

YAML is not quite a superset of JSON: it has no surrogate pairs, no long keys, and no break before a colon.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import yaml

NULL_TAG, _TAG = "tag:yaml.org,2002:null", "json"
MAX_EXPONENT = 30

JSON_OPENING = re.compile(r'\s*(\{\s*["/]|\[\s*["{])')  # YAML in brackets seldom has quotes there.
_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[\[{]|[^\s,:\]}]+')  # One for each key and each value.


def json_node(data: bytes) -> yaml.Node:
    """Parses JSON into nodes. Raises ValueError if the data is not JSON, or RecursionError."""
    text = data.decode(json.detect_encoding(data))
    value = json.loads(text, object_pairs_hook=tuple, parse_int=str, parse_float=_plain, parse_constant=str)
    return _node(value, _marks(text))


def _plain(text: str) -> str:
    """Writes a number without an exponent, as programs may write `1e-05` or `1e+06`."""
    exponent = text.lower().partition("e")[2]
    return f"{Decimal(text):f}" if exponent and abs(float(exponent)) <= MAX_EXPONENT else text


def _marks(text: str) -> Iterator[Any]:
    """Yields the place of each key and value of valid JSON, which the standard parser does not tell."""
    line = at = 0
    for token in _TOKEN.finditer(text):
        line, at = line + text.count("\n", at, token.start()), token.start()
        yield yaml.Mark("", at, line, 0, None, 0)


def _node(value: object, marks: Iterator[Any]) -> yaml.Node:
    mark = next(marks)
    if isinstance(value, tuple):
        return yaml.MappingNode(_TAG, [(_node(key, marks), _node(item, marks)) for key, item in value], mark)
    if isinstance(value, list):
        return yaml.SequenceNode(_TAG, [_node(item, marks) for item in value], mark)
    text = value.encode(errors="replace").decode() if isinstance(value, str) else json.dumps(value)
    return yaml.ScalarNode(NULL_TAG if value is None else _TAG, text, mark)
