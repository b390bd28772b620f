"""Settings before they are checked: a tree of text, which remembers where each value came from."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from capq.config.json_nodes import JSON_OPENING, NULL_TAG, json_node

MAX_FILE_BYTES = 16 << 20
MAX_VALUES = 500_000  # YAML aliases can expand a small file into billions of values.

Key = tuple[str | int, ...]

_VARIABLE = re.compile(r"\$(\$?)\{(\w+)(?::-([^}]*))?\}")
_BARE_VARIABLE = re.compile(r"\$[A-Z_][A-Z0-9_]*|\$\(\w+\)")
_NO_BREAK_SPACE = "\xa0".encode()
_LINE_OPENING = re.compile(rb"^(?:[ -]|\xc2\xa0)*(?:[\w./-]+:(?: |\xc2\xa0)+)?", re.MULTILINE)
_YAML_RULES = "indent with spaces, and put single quotes around a value that has { } : or \\"
_JSON_RULES = "JSON has no comments, and double quotes around each text"
_BREAKS_JSON_RULES = re.compile(r"[/#'$]|[^\W\d]")  # The start of a comment, or of a text without them.
_MERGE = "tag:yaml.org,2002:merge"
_flatten_mapping = yaml.constructor.SafeConstructor().flatten_mapping


class ConfigError(Exception):
    """The settings cannot be used. The message gives the place, the key and the likely fix."""


class _Loader(yaml.composer.Composer, yaml.CSafeLoader):
    """Parses with libyaml, which is fast, but builds the nodes in Python.

    An older libyaml has no limit on nesting, so the C composer would overflow the stack on a deep file.
    """

    def __init__(self, data: bytes) -> None:
        yaml.CSafeLoader.__init__(self, data)
        yaml.composer.Composer.__init__(self)


class Document:
    """A tree of settings. Scalars stay text, so the schema and not YAML decides what `no` or `0123` means."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.tree: dict[str, Any] = {}
        self._origins: dict[Key, str] = {}
        self._environment = environment
        self._values = 0

    def origin(self, key: Key) -> str:
        """Says where a value, or else its nearest parent, was set."""
        return next((self._origins[key[:n]] for n in range(len(key), 0, -1) if key[:n] in self._origins), "")

    def has(self, key: Key) -> bool:
        return self._value_at(key) is not None

    def read(self, path: Path) -> None:
        tree = self.parse(file_bytes(path), (), f"{path}:{{line}}")
        if not isinstance(tree, dict | None):
            raise ConfigError(f"{path}:1: expected `key: value` lines at the top of the file")
        self.tree = tree or {}
        self.tree.pop("$schema", None)  # By this key an editor finds the schema of a JSON file.

    def set(self, key: Key, value: Any, origin: str) -> None:
        """Overrides a value. A text in brackets or braces is read as YAML."""
        self._forget_origins(key, self._value_at(key))
        if isinstance(value, str) and re.match(r"\[(?![\da-f]*:[\da-f]*:)|\{", value):  # [::1] is not YAML.
            value = self.parse(value.encode(errors="replace"), key, origin)
        parent: Any = self.tree
        for depth, name in enumerate(key, start=1):
            if isinstance(parent, list) and str(name).isdecimal() and int(name) < len(parent):
                name = int(name)
            elif not isinstance(parent, dict):
                raise ConfigError(f"{origin}: {dotted(key[: depth - 1])} has no entry {name!r}")
            elif parent.get(name) is None:
                parent[name], self._origins[key[:depth]] = {}, origin
            if depth == len(key):
                parent[name], self._origins[key] = value, origin
            parent = parent[name]

    def nest(self, name: str) -> None:
        """Moves the origins of all parsed values under this key."""
        self._origins = {(name, *key): origin for key, origin in self._origins.items()}

    def parse(self, data: bytes, key: Key, place: str) -> Any:
        """Parses JSON or YAML as the value of `key`. `place` names its source, with `{line}` for the line."""
        try:
            node = _node(data)
            return node and self._value(node, key, place)
        except json.JSONDecodeError as error:
            hint = f"; {_JSON_RULES}" if _BREAKS_JSON_RULES.match(error.doc, error.pos) else ""
            cause = f"not valid JSON ({error.msg}: column {error.colno}){hint}"
            raise ConfigError(f"{_at(place, error.lineno - 1)}: {cause}") from None
        except yaml.MarkedYAMLError as error:  # Its own text quotes the line, which may hold a key.
            line = error.problem_mark.line if error.problem_mark else 0
            start = f", in what starts on line {error.context_mark.line + 1}" if error.context_mark else ""
            cause = f"not valid YAML ({error.problem}{start}); {_YAML_RULES}"
            raise ConfigError(f"{_at(place, line)}: {cause}") from None
        except yaml.reader.ReaderError as error:
            line = data[: error.position].count(b"\n")
            raise ConfigError(f"{_at(place, line)}: this is not plain text; save the file as UTF-8") from None
        except RecursionError:
            raise ConfigError(f"{_at(place, 0)}: the settings are nested too deeply") from None

    def _value_at(self, key: Key) -> Any:
        value: Any = self.tree
        for name in key:
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def _forget_origins(self, key: Key, value: Any) -> None:
        """Drops the origins under a key. It walks only the value, since one flag may set thousands."""
        self._origins.pop(key, None)
        if isinstance(value, dict | list):
            for name, item in value.items() if isinstance(value, dict) else enumerate(value):
                self._forget_origins((*key, name), item)

    def _value(self, node: yaml.Node, key: Key, place: str) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise ConfigError(f"{_at(place, node.start_mark.line)}: there are more than {MAX_VALUES} values")
        self._origins.setdefault(key, _at(place, node.start_mark.line))
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, (*key, index), place) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key, place)
        if node.tag == NULL_TAG:
            return None
        if _BARE_VARIABLE.fullmatch(node.value):  # Taken literally, `$KEY` would be a guessable API key.
            cause = 'a variable needs braces, as in "${NAME}"'
            raise ConfigError(f"{self.origin(key)}: {dotted(key)}: {cause}")
        return _VARIABLE.sub(lambda match: self._expand(match, key), node.value)

    def _mapping(self, node: yaml.MappingNode, key: Key, place: str) -> dict[str, Any]:
        _check_keys(node, key, place)
        merged = yaml.MappingNode(node.tag, list(node.value))
        _flatten_mapping(merged)
        mapping = {}
        for name, value in merged.value:
            self._origins[*key, name.value] = _at(place, name.start_mark.line)
            mapping[name.value] = self._value(value, (*key, name.value), place)
        return mapping

    def _expand(self, match: re.Match[str], key: Key) -> str:
        escape, name, fallback = match.groups()
        if escape:
            return match[0][1:]
        if (value := self._environment.get(name) or fallback) is None:
            raise ConfigError(f"{self.origin(key)}: {dotted(key)}: the variable {name} is not set; export it")
        return str(value)


def file_bytes(path: Path) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB")
    return data


def dotted(key: Key) -> str:
    return "".join(f"[{name}]" if isinstance(name, int) else f".{name}" for name in key).removeprefix(".")


def _node(data: bytes) -> yaml.Node | None:
    """Parses JSON, or else YAML. If it is neither, it raises the error of the one that it looks like."""
    try:
        return json_node(data)
    except ValueError as not_json:
        try:
            return _Loader(_with_plain_spaces(data)).get_single_node()
        except yaml.YAMLError:
            if isinstance(not_json, json.JSONDecodeError) and JSON_OPENING.match(not_json.doc):
                raise not_json from None
            raise


def _with_plain_spaces(data: bytes) -> bytes:
    """Mends YAML that is pasted from a web page, which has no-break spaces in place of spaces."""
    if _NO_BREAK_SPACE not in data:
        return data
    return _LINE_OPENING.sub(lambda match: match[0].replace(_NO_BREAK_SPACE, b" "), data)


def _at(place: str, line: int) -> str:
    return place.replace("{line}", str(line + 1))


def _check_keys(node: yaml.MappingNode, key: Key, place: str) -> None:
    lines: dict[str, int] = {}
    for name, _ in node.value:
        line = name.start_mark.line
        if not isinstance(name, yaml.ScalarNode):
            raise ConfigError(f"{_at(place, line)}: a key must be plain text; put quotes around this value")
        if name.value in lines and name.tag != _MERGE:
            cause = f"is repeated; the first is on line {lines[name.value] + 1}"
            raise ConfigError(f"{_at(place, line)}: {dotted((*key, name.value))} {cause}")
        lines[name.value] = line
