"""Which replica holds each stored answer, and for whom."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from sys import intern
from typing import Final

from capq.protocol.messages import Acquire, Pin

ENTRY_BYTES: Final = 210


class Pins:
    """Maps the hash of an answer's id to its replica. When it is full, the tenant with the most loses one."""

    def __init__(self, memory_bytes: int, *, has_store: bool = False) -> None:
        self.unwritten: dict[int, Pin | None] = {}  # None stands for one that was dropped.
        self._has_store = has_store
        self._owners: dict[int, str] = {}
        self._urls: dict[str, OrderedDict[int, str]] = {}  # By owner, the least recently used first.
        self.max_entries = max(1, memory_bytes // ENTRY_BYTES)
        self._fullest = ""

    def add(self, key: int, url: str, tenant: str) -> None:
        """Records a pin. It stays with its first owner, so that no tenant can take over another's."""
        if self._has_store and key not in self._owners:
            self.unwritten[key] = Pin(key, url, tenant)
        self._add(key, url, tenant)

    def restore(self, stored: Iterable[Pin]) -> None:
        for pin in stored:
            if pin.key not in self._owners:
                self._add(pin.key, intern(pin.replica), pin.tenant)

    def take_unwritten(self) -> dict[int, Pin | None]:
        unwritten, self.unwritten = self.unwritten, {}
        return unwritten

    def _add(self, key: int, url: str, tenant: str) -> None:
        if self._owners.setdefault(key, tenant := intern(tenant)) != tenant:
            return
        own = self._urls.setdefault(tenant, OrderedDict())
        own[key] = url
        if len(own) >= len(self._urls.get(self._fullest, ())):
            self._fullest = tenant
        if len(self._owners) > self.max_entries:
            if len(self._urls[self._fullest]) * len(self._urls) < self.max_entries:
                self._fullest = max(self._urls, key=lambda each: len(self._urls[each]))
            del self._owners[dropped := self._urls[self._fullest].popitem(last=False)[0]]
            if self._has_store and not self.unwritten.pop(dropped, None):
                self.unwritten[dropped] = None

    def find(self, key: int) -> str | None:
        if (owner := self._owners.get(key)) is None:
            return None
        self._urls[owner].move_to_end(key)
        return self._urls[owner][key]

    def may_name(self, acquire: Acquire) -> bool:
        """Says whether a tenant's request names its own stored answer. An unknown one may be anyone's."""
        owner = self._owners.get(acquire.pin)
        return acquire.knows_pin if owner is None else owner in ("", acquire.tenant)
