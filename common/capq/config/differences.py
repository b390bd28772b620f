"""Says how two configurations differ, without showing a secret."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from capq.config.document import Key, dotted
from capq.config.pools import ReplicaConfig
from capq.config.problems import SECRETS


class Difference(NamedTuple):
    kind: Literal["removed", "changed", "added"]
    text: str


def differences(old: Any, new: Any, key: Key = ()) -> Iterator[Difference]:
    """Compares two configurations, or two values of `key`. A setting that is left out now is removed."""
    before, after = _parts(old), _parts(new)
    if before is None or after is None:
        if old != new:
            values = f" from {_shown(old)} to {_shown(new)}" if SECRETS.isdisjoint(key) else ""
            yield Difference("changed", dotted(key) + values)
        return
    for name in before | after:
        if name not in after:
            yield _alone("removed", before[name], (*key, name))
        elif name not in before:
            yield _alone("added", after[name], (*key, name))
        elif before[name] != after[name]:
            yield from differences(before[name], after[name], (*key, name))


def _alone(kind: Literal["removed", "added"], value: Any, key: Key) -> Difference:
    is_shown = _parts(value) is None and SECRETS.isdisjoint(key)
    return Difference(kind, dotted(key) + (f" ({_shown(value)})" if is_shown else ""))


def _parts(value: Any) -> dict[str, Any] | None:
    """Gives what a section sets, the entries of a map, a pool's replicas by URL, or a model's targets."""
    if isinstance(value, BaseModel):
        return {name: each for name, each in value if name in value.model_fields_set}
    if isinstance(value, tuple) and all(isinstance(each, ReplicaConfig) for each in value):
        return {each.url: each for each in value}
    if isinstance(value, tuple) and all(isinstance(each, BaseModel) for each in value):
        return {str(number): each for number, each in enumerate(value)}
    return value if isinstance(value, dict) else None


def _shown(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_shown, value))}]"
    return f"{value:g}" if isinstance(value, float) else str(value)
