"""One life of a broker process: the real core, in a shell that has simulated streams and probes."""

from capq.broker.core import TICK_S, Broker, Link, Probe
from capq.config.broker import BrokerConfig
from tests.simulation.timeline import TIMERS, Process

SETTINGS = BrokerConfig(session=TIMERS)


class BrokerHost(Process):
    def __init__(self, world, name, *, recover, settings=SETTINGS, seat=0):
        super().__init__(world.timeline, name, TICK_S)
        self.seat = seat  # its successor takes it
        self.core = Broker(name, settings, world.pools(), self.clock, recover=recover)
        self._world = world
        self._links = {}
        self._streams = {}
        world.checker.configured(self, world.pools())

    def accept(self, stream):
        link = self._links[stream] = Link()
        self._streams[link] = stream

    def receive(self, stream, messages):
        self.timeline.note(self, "hears from", stream, messages)
        self._world.checker.broker_heard(messages, stream)
        self.core.receive(self._links[stream], messages, self.clock)

    def stream_ended(self, stream):
        self.core.disconnect(self._links[stream], self.clock)

    def reload(self):
        self.timeline.note(self, "reloads", str(list(self._world.replicas.values())))
        self._world.checker.configured(self, self._world.pools())
        self.core.configure(self._world.pools(), self.clock)

    def kill(self, *, silently):
        """A host that loses power resets no connection."""
        self.timeline.note(self, "vanishes" if silently else "is killed")
        self.alive = False
        for stream in () if silently else self._streams.values():
            stream.close_at_broker()

    def tick(self):
        core, now = self.core, self.clock
        for url, replica in list(core._fleet.replicas.items()):
            if replica.health.passing != (is_up := self._world.replicas[url].is_up):
                core.probed(url, Probe.PASSED if is_up else Probe.FAILED, "", now)
        core.tick(now)
        holders = {lease.session.name for each in core._fleet.replicas.values() for lease in each.leases}
        self._world.checker.broker_ticked(self, holders)

    def flush(self):
        ready = self.core.flush(self.clock)
        for link, messages in ready.messages.items():
            if stream := self._streams.get(link):
                self._world.checker.broker_said(self, messages)
                stream.to_worker(messages)
        for link in ready.closed:
            if stream := self._streams.pop(link, None):
                self.timeline.note(self, "closes", stream)
                stream.close_at_broker()
