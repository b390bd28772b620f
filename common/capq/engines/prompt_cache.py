"""Describes how an engine's cache of prompts can be kept from showing one tenant what another has sent."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

Version = tuple[int, ...]
ALWAYS: Version = ()


class CacheFacts(NamedTuple):
    """What one server tells of its cache."""

    version: str
    is_off: bool = False
    refuses_salt: bool = False


def salt_field(route: str, salt: str, slots: int) -> dict[str, object]:
    return {"cache_salt": salt}


class PromptCache(NamedTuple):
    """The defaults describe a cache that no request can opt out of."""

    since: Mapping[str, Version] = {}
    """The routes on which `fields` work, each with the oldest version that was seen to honour them."""
    fields: Callable[[str, str, int], dict[str, object]] = salt_field
    """Gives what to set in a request, from its route, its tenant's salt and the replica's slots, if told."""
    keeps_own_hits: bool = False
    """Whether a tenant still finds its own prompts. If not, the fields are set only where they are needed."""
    serves_inference: bool = False
    """Whether embeddings and the like use the cache too."""
    read: Callable[[Callable[[str], Awaitable[bytes]]], Awaitable[CacheFacts]] | None = None
    """Asks a server about it. Raises one of `UNEXPECTED_ANSWER` if that does not tell its version."""

    def unsalted_routes(self, facts: CacheFacts) -> tuple[str, ...]:
        """Lists the routes of `since` on which one server would not honour the fields."""
        return tuple(
            route
            for route, first in self.since.items()
            if facts.refuses_salt or is_older(facts.version, first)
        )


def is_older(version: str, first: Version) -> bool:
    """Says whether a server is a release from before `first`."""
    numbers = tuple(map(int, re.findall(r"\d+", version)[:3]))
    return (0, 2) <= numbers < first  # A build from a clone with no tags calls itself 0.0 or 0.1.


def since(version: Version, routes: str) -> dict[str, Version]:
    """Builds a part of `PromptCache.since` from routes with spaces between them."""
    return dict.fromkeys(routes.split(), version)
