"""What this broker last learned of the election. The elector writes it, and inspection reads it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class ElectionState:
    leader: str = ""  # the address of another broker
    trouble: str = ""  # why the store cannot be used

    def who_leads(self) -> str:
        if self.trouble:
            return f"the election cannot be held: {self.trouble}"
        return f"{self.leader} leads" if self.leader else "no broker leads yet"
