"""Each state machine alone, with the test speaking for the other side and moving the clock."""

from random import Random

from capq.broker.core import Link, Probe
from capq.config.broker import SessionTimers
from capq.config.pools import PoolConfig
from capq.protocol.enums import Outcome, ReplicaState
from capq.protocol.messages import (
    NO_USAGE,
    Ack,
    Acquire,
    Grant,
    PoolRoute,
    Refusal,
    Release,
    ReplicaInfo,
    Routes,
    Running,
    Shares,
)
from capq.session.machine import Session
from capq.sim.core_driver import CoreDriver

A, B = "http://a", "http://b"
POOL = "main"
T, MARGIN = SessionTimers().timeout, SessionTimers().margin


def acquire(lease=0, **fields):
    return Acquire(lease, POOL, **fields)


def running(lease, url=A):
    return Running(acquire(lease), url)


def pools(capacities, **settings):
    replicas = [{"url": url, "capacity": capacity} for url, capacity in capacities.items()]
    return {POOL: PoolConfig(replicas=replicas, **settings)}


class BrokerStage(CoreDriver):
    """A broker with one pool, whose replicas are up."""

    def __init__(self, capacities, *, recover=False, **settings):
        super().__init__(pools(capacities, **settings), recover=recover)
        self.peers = []
        for url in capacities:
            self.probe(url, Probe.PASSED)

    def hello(self, session, generation=1, **fields):
        self.peers.append(Peer(self, self.connect(session, generation=generation, **fields)))
        return self.peers[-1]

    def probe(self, url, result, times=1):
        for _ in range(times):
            self.core.probed(url, result, "", self.now)
            self.flush()

    def configure(self, capacities):
        self.core.configure(pools(capacities), self.now)
        self.flush()

    def wait(self, seconds, *, silent=()):
        """Moves the clock on. All peers beat meanwhile, but for the silent ones."""
        beating = [peer.link for peer in self.peers if peer not in silent]
        self.advance_to(self.now + seconds, beating)
        self.tick(beating)

    def stall(self, seconds):
        """Pauses the broker, which then runs its timer before it reads a socket."""
        self.now += seconds
        self.tick()

    def pool(self, name=POOL):
        (pool,) = (pool for pool in self.core.views.fleet(self.now).pools if pool.name == name)
        return pool

    def replica(self, url=A):
        return self.core.views.replica(url, self.now)

    def in_flight(self, url=A):
        return self.replica(url).in_flight

    def state(self, url=A):
        return self.replica(url).state


class Peer:
    """One stream to the broker."""

    def __init__(self, stage, link=None):
        self.link = link or Link()
        self.inbox = stage.inboxes[self.link]
        self._stage = stage

    def says(self, *messages):
        self._stage.send(self.link, *messages)

    def asks(self, *leases, **fields):
        self.says(*(acquire(lease, **fields) for lease in leases))

    def releases(self, lease, outcome=Outcome.SERVED):
        self.says(Release(lease, outcome))

    def breaks(self):
        self._stage.core.disconnect(self.link, self._stage.now)
        self._stage.flush()

    def hears(self, kind):
        """The messages of that kind since the last call."""
        return _take(self.inbox, kind)

    def grants(self):
        return {grant.lease: grant.replica for grant in self.hears(Grant)}

    def refusals(self):
        return {refusal.lease: refusal.reason for refusal in self.hears(Refusal)}


class SessionStage:
    """A worker that is in touch with a broker of two replicas."""

    def __init__(self, on_broker_loss="share", shares=None):
        self.now = 0.0
        self.session = Session("worker", on_broker_loss, Random(0), frontend=True)
        self.connect()
        route = PoolRoute(POOL, "/", (A, B), max_waiting=4, queue_timeout_s=60)
        self.hears(ack(), ReplicaInfo(A, ReplicaState.UP), ReplicaInfo(B, ReplicaState.UP), Routes((route,)))
        if shares is not None:
            self.hears(Shares(1, shares))
        self.session.outbox.clear()

    def connect(self):
        return self.session.connect(self.now)

    def stream_breaks(self):
        self.session.disconnected(self.session.stream, self.now)

    def hears(self, *messages, stream=None):
        self.session.receive(stream or self.session.stream, messages, self.now)

    def said(self, kind):
        """The messages of that kind since the last call."""
        return _take(self.session.outbox, kind)

    def asks(self, **fields):
        return self.session.acquire(acquire(**fields), lambda _: None, self.now)

    def runs(self, url=A, **fields):
        lease = self.asks(**fields)
        self.hears(Grant(lease.acquire.lease, url))
        return lease

    def releases(self, lease, outcome=Outcome.SERVED):
        self.session.release(lease, outcome, NO_USAGE, self.now)

    def wait(self, seconds):
        self.now += seconds
        self.session.tick(self.now)


def ack(beat=0, broker="broker", *, recovering=False, timeout_s=T):
    return Ack(beat, broker, recovering, timeout_s, beat_s=0.5, recall=100)


def _take(outbox, kind):
    taken = [message for message in outbox if isinstance(message, kind)]
    outbox[:] = [message for message in outbox if not isinstance(message, kind)]
    return taken
