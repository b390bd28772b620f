"""What this broker last learned of the election. The elector writes it, and inspection reads it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Standing:
    leader: str = ""  # the address of another broker
    trouble: str = ""  # with the store
