"""What the broker logs of its replicas."""

import logging

from capq.broker.observe.replica_log import ReplicaLog
from testbed.core.stage import A, BrokerStage, pools


def test_a_replica_that_is_drained_first_is_logged_as_removed(caplog):
    caplog.set_level(logging.INFO)
    broker, log = BrokerStage({A: 1}), ReplicaLog()

    for settings in (pools({A: 1}, drained=True), pools({}), pools({})):
        broker.core.configure(settings, broker.now)
        for replica in broker.core.flush(broker.now).changed_replicas:
            log.changed(replica)

    assert caplog.messages == [f"Replica {A} is drained", f"Replica {A} is removed"]
