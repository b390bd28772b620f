"""An engine whose probe says 503 keeps its requests only while it is seen to work on them."""

import pytest

from capq.broker.core import Probe
from capq.engines.engine import EngineFacts, EngineLoad
from capq.protocol.enums import ReplicaState
from testbed.core.stage import A, BrokerStage

DOWN, EJECTED = ReplicaState.DOWN, ReplicaState.EJECTED


class Unready(BrokerStage):
    """A replica that has one request, and has failed its probe."""

    def __init__(self, engine="sglang"):
        super().__init__({A: 4})
        self.core.described(A, EngineFacts(engine), self.now)
        self.peer, self._progress = self.hello("worker"), 0
        self.peer.asks(1)
        self.run(1, probe=Probe.PASSED)
        self.run(3)

    def run(self, seconds, *, probe=Probe.LOADING, tokens_per_s=1, tells_load=True):
        for _ in range(seconds):
            self.wait(1)
            self._progress += tokens_per_s
            if tells_load:
                self.core.load_read(A, EngineLoad("/v1/loads", (1,), (0,), progress=self._progress), self.now)
            self.probe(A, probe)


def test_it_may_take_as_long_as_it_needs_and_gets_nothing_new():
    stage = Unready()

    stage.run(600)
    stage.peer.asks(2)

    assert (stage.state(), stage.peer.grants()) == (EJECTED, {1: A})
    stage.peer.releases(1)
    assert stage.state() is DOWN


@pytest.mark.parametrize(
    ("seconds", "mishap"),
    [(1, {"probe": Probe.FAILED}), (20, {"tokens_per_s": 0}), (31, {"tells_load": False})],
    ids=["its port closes", "it stalls", "a proxy says 503 for it"],
)
def test_it_is_down_once_it_is_not_seen_to_work(seconds, mishap):
    stage = Unready()
    assert stage.state() is EJECTED

    stage.run(seconds, **mishap)

    assert stage.state() is DOWN


def test_an_engine_whose_503_is_no_drain_is_down_at_once():
    assert Unready("vllm").state() is DOWN
