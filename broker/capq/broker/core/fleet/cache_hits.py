"""Counts a replica's prompt tokens, and those of them that were cached, from the best source that it has."""

from __future__ import annotations

from typing import Final

from capq.broker.core.fleet.work import Work
from capq.engines.engine import EngineLoad
from capq.protocol.messages import Release

COUNTERS: Final = "the engine's counters"
USAGE: Final = "usage"


class CacheHits:
    """The cache hits since the broker started. Many engines always say 0 in `usage`, which is no source."""

    def __init__(self) -> None:
        self.source = ""  # It is empty while nothing tells of hits.
        self.prompt_tokens = self.cached_tokens = 0
        self.has_fetched = False  # It was handed a prompt, which its counters would count as a hit.

    def released(self, release: Release, work: Work) -> None:
        if self.source != COUNTERS and not work.is_handed_over:
            self.prompt_tokens += release.prompt_tokens
            self.cached_tokens += release.cached_tokens
            if release.cached_tokens:
                self.source = USAGE

    def read(self, old: EngineLoad | None, new: EngineLoad, *, is_decoder: bool) -> None:
        if is_decoder or self.has_fetched:
            self.source = USAGE if self.cached_tokens else ""
            return
        if new.prompt_tokens is None:
            return
        self.source = COUNTERS
        if old and old.prompt_tokens is not None and new.prompt_tokens > old.prompt_tokens:
            found = new.cached_tokens + new.offloaded_tokens - old.cached_tokens - old.offloaded_tokens
            self.prompt_tokens += new.prompt_tokens - old.prompt_tokens
            self.cached_tokens += max(0, found)
