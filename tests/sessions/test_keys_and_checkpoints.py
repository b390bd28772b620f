"""How run-time keys reach a frontend, and how the broker learns that they have."""

from hashlib import sha256

from capq.protocol.key_shards import SHARDS, KeyInfo, pack, shard_of
from capq.protocol.messages import Checkpoint, Hello, KeyShard, Routes
from testbed.core.stage import A, BrokerStage, SessionStage

HASHES = [sha256(b"%d" % number).digest() for number in range(2001)]
OLD, NEW = HASHES[:-1], HASHES[-1]


def shards(hashes):
    keys = [{} for _ in range(SHARDS)]
    for each in hashes:
        keys[shard_of(each)][each] = KeyInfo(each.hex()[:8], "team", 0)
    return [pack(number, own) for number, own in enumerate(keys)]


def configure(stage, hashes):
    stage.core.configure_keys(shards(hashes))
    stage.flush()


def connected(hashes):
    stage, worker = BrokerStage({A: 1}), SessionStage()
    configure(stage, hashes)
    peer = stage.hello("worker", frontend=True)
    worker.hears(*peer.hears(KeyShard))
    return stage, peer, worker


def reconnect(stage, worker):
    worker.connect()
    return stage.hello("worker", 2, frontend=True, key_digests=worker.said(Hello)[0].key_digests)


def test_a_new_key_sends_one_shard_and_so_does_its_revocation():
    stage, peer, worker = connected(OLD)
    keys = worker.session.routes.keys
    assert all(map(keys.find, OLD)) and not keys.find(NEW)

    for hashes in (HASHES, OLD):
        configure(stage, hashes)
        (shard,) = peer.hears(KeyShard)
        worker.hears(shard)
        assert bool(keys.find(NEW)) == (NEW in hashes)


def test_a_reconnect_sends_none_even_to_another_broker():
    _, _, worker = connected(OLD)
    successor = BrokerStage({A: 1})
    configure(successor, OLD)

    assert reconnect(successor, worker).hears(KeyShard) == []


def test_a_reconnect_empties_a_shard_whose_last_key_was_revoked_meanwhile():
    stage, peer, worker = connected([NEW])
    assert worker.session.routes.keys.find(NEW)
    peer.breaks()
    configure(stage, [])

    (shard,) = reconnect(stage, worker).hears(KeyShard)
    worker.hears(shard)

    assert not worker.session.routes.keys.find(NEW)


def test_only_frontends_get_keys():
    stage, _, _ = connected(OLD)
    client = stage.hello("a client")

    configure(stage, HASHES)

    assert client.hears(KeyShard) == []


def test_a_frontend_is_behind_until_it_has_echoed_the_checkpoint():
    stage, worker = BrokerStage({A: 1}), SessionStage()
    peer = stage.hello("one", name="one", frontend=True)
    stage.hello("a client", name="a client")

    number = stage.core.set_checkpoint()
    stage.flush()
    assert stage.core.frontends_behind(number) == ["one"]
    worker.hears(*peer.hears(Checkpoint))
    peer.says(*worker.said(Checkpoint))

    assert (stage.core.frontends_behind(number), stage.core.frontends_at(number)) == ([], ["one"])
    assert stage.core.frontends_behind(stage.core.set_checkpoint()) == ["one"]


def test_a_new_stream_gets_the_keys_then_the_routes_and_then_the_checkpoint():
    stage = BrokerStage({A: 1})
    configure(stage, [NEW])
    stage.core.set_checkpoint()

    told = stage.hello("late", frontend=True).hears((KeyShard, Routes, Checkpoint))

    assert list(map(type, told)) == [KeyShard, Routes, Checkpoint]
