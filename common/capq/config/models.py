"""The settings of the names that clients ask for, and of the places where each is served."""

from __future__ import annotations

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from capq.config.sections import Section
from capq.config.values import ModelName, Seconds

MAX_TARGETS = 16


class TargetConfig(Section):
    """One place where a model may be served. A pool's name may stand for the whole entry."""

    pool: Annotated[str, Field(min_length=1, max_length=256)]
    """The pool that serves it."""
    model: ModelName | None = None
    """The model's name there. Default: the name that was asked for."""
    max_wait: Seconds | None = None
    """Go on to the next target when the wait here is expected to pass this, or has. Default: go on only when
    this target cannot serve."""
    weight: Annotated[float, Field(ge=0, le=1_000_000)] | None = None
    """Targets with weights are drawn for first place, once for each conversation. At 0 it gets nothing."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"pool": value} if isinstance(value, str) else value


class ModelConfig(Section):
    """A name that clients may ask for. A list of targets may stand for the whole entry."""

    targets: Annotated[tuple[TargetConfig, ...], Field(min_length=1, max_length=MAX_TARGETS)]
    """Where a request for it may go, in order."""

    @model_validator(mode="before")
    @classmethod
    def _from_list(cls, value: Any) -> Any:
        return {"targets": value} if isinstance(value, list) else value

    @model_validator(mode="after")
    def _targets_are_of_use(self) -> Self:
        if all(target.weight == 0 for target in self.targets):
            raise ValueError("every target has the weight 0, so none could serve")
        if len({(target.pool, target.model) for target in self.targets}) < len(self.targets):
            raise ValueError("two targets have the same pool and model")
        return self
