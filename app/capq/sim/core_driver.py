"""Runs the broker's core in virtual time. The simulator, the tests and the benchmarks all do so here."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from capq.broker.core import Action, Broker, Link, Probe
from capq.config.broker import BrokerConfig
from capq.config.pools import PoolConfig
from capq.engines.engine import EngineFacts
from capq.protocol.messages import Beat, BrokerMessage, FrontendMessage, Grant, Hello


class CoreDriver:
    """Stands in for the broker's shell. Its user moves `now`, and speaks for the frontends."""

    def __init__(
        self, pools: Mapping[str, PoolConfig], settings: BrokerConfig | None = None, *, recover: bool = False
    ) -> None:
        self.now = self.wake_at = 0.0
        self.core = Broker("broker", settings or BrokerConfig(), pools, self.now, recover=recover)
        self.inboxes: dict[Link, list[BrokerMessage]] = defaultdict(list)
        self.actions: list[Action] = []  # Its user takes them, and tells the core how each has ended.

    def bring_up(self, url: str, facts: EngineFacts) -> None:
        self.core.described(url, facts, self.now)
        self.core.probed(url, Probe.PASSED, "", self.now)

    def connect(self, session: str, **fields: Any) -> Link:
        self.send(link := Link(), Hello(session=session, **fields))
        return link

    def send(self, link: Link, *messages: FrontendMessage) -> None:
        self.core.receive(link, messages, self.now)
        self.flush()

    def tick(self, beating: Collection[Link] = ()) -> None:
        for link in beating:
            self.core.receive(link, [Beat()], self.now)
        self.core.tick(self.now)
        self.flush()

    def advance_to(self, end: float, beating: Collection[Link] = ()) -> None:
        """Moves the clock on, with a tick whenever the core asks for one."""
        while self.wake_at < end:
            self.now = max(self.now, self.wake_at)
            self.tick(beating)
        self.now = end

    def flush(self) -> None:
        ready = self.core.flush(self.now)
        self.wake_at = max(self.now, ready.wake_at)
        self.actions += ready.actions
        for link, messages in ready.messages.items():
            self.inboxes[link] += messages

    def take_grants(self, link: Link) -> list[Grant]:
        """Empties a link's inbox, and gives the grants that were in it."""
        return [message for message in self.inboxes.pop(link, ()) if type(message) is Grant]
