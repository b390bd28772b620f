"""Calls by which replicas put themselves in a pool."""

from __future__ import annotations

from capq.broker.discovery import Discovery


class RegistrationMethods:
    def __init__(self, discovery: Discovery) -> None:
        self._discovery = discovery
