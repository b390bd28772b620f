"""One life of a broker process: the real core, in a shell that has simulated streams and probes."""

from capq.broker.core import TICK_S, Broker, Link, Probe
from capq.config.broker import BrokerConfig
from capq.engines.engine import EngineFacts, EngineLoad
from tests.simulation.bookkeeper import PRICES
from tests.simulation.devices import Actor
from tests.simulation.store import Keeper
from tests.simulation.timeline import TIMERS, Process

SETTINGS = BrokerConfig(session=TIMERS)
ENGINE = "ollama"  # Its usual size is one slot, so a small load moves its limit both ways.


class BrokerHost(Process):
    def __init__(self, world, name, *, recover, settings=SETTINGS, seat=0):
        super().__init__(world.timeline, name, TICK_S)
        self.seat = seat  # its successor takes it
        store = world.usage_store
        self.core = Broker(name, settings, world.pools(), self.clock, recover=recover, has_store=bool(store))
        self.core.configure_prices(PRICES if store else {})
        self._keeper = store and Keeper(self, store)
        self.core.configure_tenants(world.tenants, self.clock)
        self._world = world
        self._actor = Actor(self, world) if world.engines else None
        self._links = {}
        self._streams = {}
        world.checker.configured(self, world.pools())

    def set_clock(self):
        self.core.set_clock(self.timeline.unix_time, self.clock)

    def accept(self, stream):
        link = self._links[stream] = Link()
        self._streams[link] = stream

    def receive(self, stream, messages):
        self.timeline.note(self, "hears from", stream, messages)
        self._world.checker.broker_heard(messages, stream)
        self.core.receive(self._links[stream], messages, self.clock)
        if self._links[stream].session:
            self._world.bookkeeper.broker_took(self, stream.worker, messages)

    def stream_ended(self, stream):
        self.core.disconnect(self._links[stream], self.clock)

    def reload(self):
        self.timeline.note(self, "reloads", str(list(self._world.replicas.values())))
        self._world.checker.configured(self, self._world.pools())
        self.core.configure(self._world.pools(), self.clock)
        if self._actor:
            self._actor.configured()

    def kill(self, *, silently):
        """A host that loses power resets no connection."""
        self.timeline.note(self, "vanishes" if silently else "is killed")
        self.alive = False
        self._world.checker.may_have_lost_usage = True
        for stream in () if silently else self._streams.values():
            stream.close_at_broker()

    def tick(self):
        core, now = self.core, self.clock
        for url, replica in list(core._fleet.replicas.items()):
            if self._world.replicas[url].is_learned and self._world.replicas[url].is_up:
                self._read_engine(url)
            if engine := self._world.splitting_engine:
                core.described(url, EngineFacts(engine), now)
            if self._actor:
                self._actor.read(url, replica.facts)
            if replica.health.passing != (is_up := self._world.replicas[url].is_up):
                core.probed(url, Probe.PASSED if is_up else Probe.FAILED, "", now)
        core.tick(now)
        holders = {lease.session.name for each in core._fleet.replicas.values() for lease in each.leases}
        self._world.checker.broker_ticked(self, holders)

    def _read_engine(self, url):
        slots, inside = self._world.replicas[url].capacity - 1, self._world.checker.open_on(url)
        load = EngineLoad("/metrics", (min(inside, slots),), (max(0, inside - slots),))
        self.core.described(url, EngineFacts(ENGINE, started=f"with {slots} slots"), self.clock)
        self.core.load_read(url, load, self.clock)

    def flush(self):
        ready = self.core.flush(self.clock)
        if self._actor:
            self._actor.flushed(ready)
        if self._keeper:
            self._keeper.catch_up(ready.write)
        for url, replica in self._world.replicas.items():
            if replica.is_learned and (view := self.core.views.replica(url, self.clock)):
                self._world.checker.learned(self, url, view.capacity if view.was_ever_up else 0)
        for link, messages in ready.messages.items():
            if stream := self._streams.get(link):
                self._world.checker.broker_said(self, messages)
                stream.to_worker(messages)
        for link in ready.closed:
            if stream := self._streams.pop(link, None):
                self.timeline.note(self, "closes", stream)
                stream.close_at_broker()
