"""Finds a model among those that replicas list, under any spelling that their engines take."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Protocol, TypeVar

from capq.engines import engine_named
from capq.engines.engine import Engine

_Replica = TypeVar("_Replica")


class ListsModels(Protocol):
    """A replica's engine and models, as the broker or a frontend has them."""

    @property
    def engine(self) -> str: ...
    @property
    def models(self) -> dict[str, str]: ...
    @property
    def lists_models(self) -> bool: ...
    @property
    def refuses_key(self) -> bool: ...


class ModelNames:
    """The models of a group of replicas."""

    def __init__(
        self, replicas: Iterable[ListsModels] = (), unheard: str = "", declared: Iterable[str] = ()
    ) -> None:
        """`declared` are the names that their pool serves, whether or not a replica has them now."""
        self.unheard = unheard  # The URL of one that has never been up, and so may have any model.
        self.listed = set(declared)
        self.has_unlisted = False  # Some replica may have a model that it does not list.
        self.takes_any_name = False
        self._by_spelling: dict[Engine, dict[str, str]] = {}
        lists, hides_wrong_model = [], False
        for replica in replicas:
            engine = engine_named(replica.engine)
            self.listed.update(replica.models)
            self.has_unlisted |= _has_unlisted(replica)
            self.takes_any_name |= engine.takes_any_name
            hides_wrong_model |= engine.hides_wrong_model
            if replica.models:
                lists.append(replica.models)
            if engine.canonical_model is not str:
                spellings = self._by_spelling.setdefault(engine, {})
                spellings.update((engine.canonical_model(name), name) for name in replica.models)
        # A replica without a list is taken to be like the others, unless a mistake would never be seen.
        is_unsure = hides_wrong_model and self.has_unlisted
        self._shared = set() if is_unsure else self.listed.intersection(*lists)
        self._default = next((name for each in lists for name in each if name in self._shared), "")

    @property
    def is_mixed(self) -> bool:
        """Whether its replicas share no model, so that only a listed name says which is meant."""
        return bool(self.listed) and not self._shared

    def find(self, name: str) -> str:
        """Gives the name under which the model is listed. It is empty if no replica lists it."""
        if name in self.listed:
            return name
        found = (names.get(engine.canonical_model(name)) for engine, names in self._by_spelling.items())
        return next(filter(None, found), "")

    def served_as(self, name: str, *, is_elsewhere: bool) -> str:
        """Gives the model that answers for a name, which is the one to count and to price.

        Many engines answer for any name with the model that they have. Only the name itself tells of a server
        that lists nothing, or of one that is elsewhere, as a provider or a fallback is.
        """
        return self.find(name) or (name if is_elsewhere or not self._default else self._default)

    def who_may_serve(self, name: str, replicas: Mapping[_Replica, ListsModels]) -> list[_Replica]:
        """Narrows some of the group's replicas to those that may get a request for the model."""
        if listed := self.find(name):
            return [
                each
                for each, facts in replicas.items()
                if may_serve(facts, listed) and (facts.models or listed in self._shared)
            ]
        if name and (self.is_mixed or self.unheard):  # Many engines would answer with whatever they have.
            return [each for each, facts in replicas.items() if _has_unlisted(facts)]
        # Some engines take any name, and the others will say what is wrong. One with no model comes last.
        able = [
            each for each, facts in replicas.items() if not name or facts.models or not facts.lists_models
        ]
        return able or list(replicas)

    def why_withheld(self, name: str) -> str:
        """Says why the replicas that list models get no request for a name, if the cause is `unheard`."""
        if not (name and self.unheard and self.listed) or self.find(name):
            return ""
        return (
            f"no replica lists the model {name!r}, and {self.unheard}, which may have it, has never been up;"
            " send a name from GET /v1/models, or make this name an alias of one in the pool's `aliases`"
        )


class ModelPatterns:
    """Names from the settings. One that is spelled out wins, and then the longest wildcard."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._names = set(names)
        self._wildcards = sorted([name for name in self._names if name.endswith("*")], key=len, reverse=True)

    def find(self, model: str) -> str:
        """Gives the name that stands for a model. It is empty if none does."""
        if model in self._names:
            return model
        for pattern in self._wildcards:
            if matches(pattern, model):
                return pattern
        return ""


def matches(pattern: str, name: str) -> bool:
    """Says whether a name in the settings, which may end in `*`, stands for a model."""
    return name.startswith(pattern[:-1]) if pattern.endswith("*") else name == pattern


def may_serve(replica: ListsModels, listed_name: str) -> bool:
    """Says whether a replica has a model that its pool lists. One without a list may have any."""
    if listed_name in replica.models or not (replica.models or replica.lists_models):
        return True
    spell = engine_named(replica.engine).canonical_model
    return spell is not str and spell(listed_name) in map(spell, replica.models)


def _has_unlisted(replica: ListsModels) -> bool:
    return replica.refuses_key or not (replica.models or replica.lists_models)
