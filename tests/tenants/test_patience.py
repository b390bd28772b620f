"""An overloaded pool stays useful to clients that time out, and stays in order for those that do not."""

import random

import pytest

from capq.protocol.enums import Outcome
from capq.protocol.messages import Release
from testbed.core.rig import Rig

SLOTS, SERVICE_S = 4, 0.4
CAPACITY_PER_S = SLOTS / SERVICE_S


class Clients:
    """Arrive at random. Each leaves when its answer ends or its patience does."""

    def __init__(self):
        self.rig = Rig([SLOTS], placement="least-loaded")
        self.rig.on_grant = self._granted
        self.random = random.Random(0)
        self.answered_at = []
        self._leaves_at = {}
        self._newest_leaves_at = 0.0  # it may be granted before its lease is known here

    def arrive(self, load, until_s, patience_s):
        rig = self.rig
        while rig.now < until_s:
            rig.wait(self.random.expovariate(load * CAPACITY_PER_S))
            self._newest_leaves_at = rig.now + patience_s()
            lease = rig.acquire()
            self._leaves_at[lease] = self._newest_leaves_at
            rig.later(self._newest_leaves_at - rig.now, Release(lease, Outcome.UNSPECIFIED))

    def _granted(self, lease):
        rig, service_s = self.rig, SERVICE_S * self.random.uniform(0.5, 1.5)
        if rig.now + service_s < self._leaves_at.get(lease, self._newest_leaves_at):
            self.answered_at.append(rig.now + service_s)
            rig.later(service_s, Release(lease, Outcome.SERVED))


@pytest.mark.parametrize("load", [1, 2, 10])
@pytest.mark.parametrize("timeouts_s", [[2], [5], [2, 3, 4]], ids=str)
def test_goodput_stays_near_capacity_when_clients_time_out(load, timeouts_s):
    clients = Clients()

    clients.arrive(load, 80, lambda: clients.random.choice(timeouts_s))

    goodput = sum(20 <= at < 80 for at in clients.answered_at) / 60
    assert goodput > 0.9 * CAPACITY_PER_S


def test_patient_clients_are_served_in_order_though_some_cancel():
    clients = Clients()

    def patience_s():
        return clients.random.uniform(0, 10) if clients.random.random() < 0.2 else 1e6

    clients.arrive(2, 60, patience_s)

    served = list(clients.rig.grants)
    assert len(served) > 500
    assert served == sorted(served)


def test_order_returns_once_clients_stop_leaving():
    clients = Clients()
    clients.arrive(3, 20, lambda: 2)
    assert list(clients.rig.grants) != sorted(clients.rig.grants)

    clients.arrive(3, 30, lambda: 1e6)
    earlier = len(clients.rig.grants)
    clients.arrive(3, 40, lambda: 1e6)

    served = list(clients.rig.grants)[earlier:]
    assert served == sorted(served)
