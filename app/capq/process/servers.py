"""The servers that one process runs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import anyio
from anyio.abc import TaskGroup

from capq.config.schema import Config

if TYPE_CHECKING:  # Each is imported only by the commands that run it.
    from capq.process.broker_part import BrokerPart
    from capq.process.frontend_part import FrontendPart


@dataclass
class Servers:
    tasks: TaskGroup
    config: Config  # the one in force
    frontend: FrontendPart | None = None
    broker: BrokerPart | None = None
    stopped: anyio.Event = field(default_factory=anyio.Event)

    @property
    def parts(self) -> list[FrontendPart | BrokerPart]:
        return [part for part in (self.frontend, self.broker) if part]

    @property
    def addresses(self) -> dict[str, str]:
        return {name: address for part in self.parts for name, address in part.addresses.items()}
