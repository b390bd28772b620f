"""Builds a `Config` from a file, then CAPQ_* variables, then flags. The later wins."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from capq.config.document import ConfigError, Document, Key
from capq.config.pools import NOT_FOR_PROVIDERS
from capq.config.problems import explain
from capq.config.schema import Config

EVERY_POOL = "*"


class Override(NamedTuple):
    """One setting that is given outside the file."""

    key: Key
    value: Any
    origin: str  # as the user spelled it: a flag or a variable


_FLAG = TypeAdapter(bool)


@dataclass(frozen=True)
class Sources:
    """The places that settings come from. A process keeps them, so that a reload can read them again."""

    file: Path | None = None
    variables: Sequence[Override] = ()
    flags: Sequence[Override] = ()
    presets: Sequence[Override] = ()  # for keys that nothing else sets
    environment: Mapping[str, str] = field(default_factory=lambda: os.environ, repr=False)

    def load(self) -> Config:
        """Reads all sources and checks the result. Raises ConfigError."""
        document = Document(self.environment)
        if self.file:
            document.read(self.file)
        for override in (*self._dotted_variables(), *self.variables, *self.flags):
            for key in _expanded(override.key, document.tree):
                document.set(key, override.value, override.origin)
        for preset in self.presets:
            if not document.has(preset.key):
                document.set(*preset)
        try:
            return Config.model_validate(_with_defaults(document.tree))
        except ValidationError as error:
            raise ConfigError(explain(error, document)) from None

    def _dotted_variables(self) -> Iterator[Override]:
        """Yields the variables that spell out a key, such as CAPQ_FRONTEND__LIMITS__BODY_SIZE."""
        for name, value in sorted(self.environment.items()):
            if name.startswith("CAPQ_") and "__" in name:
                yield Override(tuple(name.removeprefix("CAPQ_").lower().split("__")), value, name)


def _expanded(key: Key, tree: dict[str, Any]) -> list[Key]:
    if key[:2] != ("pools", EVERY_POOL):
        return [key]
    pools = tree.get("pools")
    names = [name for name in pools if _inherits(pools[name], key[2])] if isinstance(pools, dict) else []
    return [("pools", name, *key[2:]) for name in names]


def _inherits(pool: Any, setting: object) -> bool:
    """Says whether a pool, as it was written, takes a setting that is given for all pools."""
    flag = pool.get("provider") if isinstance(pool, dict) else None
    with suppress(ValidationError):
        return setting not in NOT_FOR_PROVIDERS or not _FLAG.validate_python(flag)
    return True


def _with_defaults(tree: dict[str, Any]) -> dict[str, Any]:
    pools, defaults, tenants = tree.get("pools"), tree.get("defaults"), tree.get("tenants")
    tree = dict(without_nulls(tree))
    if isinstance(pools, dict):
        base = without_nulls(defaults) if isinstance(defaults, dict) else {}
        tree["pools"] = {
            name: merged({k: v for k, v in base.items() if _inherits(pool, k)}, without_nulls(pool or {}))
            for name, pool in pools.items()
        }
    if isinstance(tenants, dict):  # An empty tenant is kept, since any tenant makes keys required.
        tree["tenants"] = {name: without_nulls(tenant or {}) for name, tenant in tenants.items()}
    return tree


def merged(base: Any, over: Any) -> Any:
    if not isinstance(over, dict):
        return over
    base = base if isinstance(base, dict) else {}
    return base | {name: merged(base.get(name), value) for name, value in over.items()}


def without_nulls(value: Any) -> Any:
    """Drops the keys that have no value, such as a section whose lines are all commented out."""
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {name: without_nulls(item) for name, item in value.items() if item is not None}
