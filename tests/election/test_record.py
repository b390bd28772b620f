"""The format of stored run-time changes."""

import json
from pathlib import Path

import pytest

from capq.broker.changes import record
from capq.broker.overlay import Overlay
from capq.config.pools import ReplicaConfig
from capq.config.schema import Config

VERSION_1 = Path(__file__).with_name("changes-v1.json").read_bytes()  # never edit it: stores hold its like
A, B, C, D = (f"http://{host}" for host in "abcd")


def overlay(**chat):
    chat = {"capacity": 4, "replicas": [A, B], "timeouts": {"queue": 10}} | chat
    pools = {"chat": chat, "old": {"replicas": [D]}, "found": {"discovery": {"registration": True}}}
    overlay = Overlay(Config.model_validate({"pools": pools}))
    overlay.set_discovered("found", {D: ReplicaConfig(url=D)}, is_settled=True)
    return overlay


def changed():
    result = overlay()
    result.set_pool("chat", {"capacity": 8, "timeouts": {"queue": 300, "gap": 5}})
    result.set_replica("chat", {"url": A, "drained": True})
    result.remove_replica("chat", B)
    result.set_replica("chat", {"url": C, "capacity": 2, "api_key": "sk-c"})
    result.remove_pool("old")
    result.set_pool("new", {"route_prefix": "/new", "replicas": [{"url": D, "capacity": 3}]})
    result.set_replica("found", {"url": D, "drained": True})
    return result


def test_version_1_is_read_and_written_as_ever():
    restored = overlay()

    assert record.restore(VERSION_1, restored) == []
    assert restored.pools() == changed().pools()
    assert json.loads(record.encode(changed())) == json.loads(VERSION_1)
    assert record.encode(restored) == record.encode(changed())


def test_a_change_to_a_discovered_replica_does_not_bring_it_back():
    restored = overlay()
    restored.set_discovered("found", {}, is_settled=True)

    record.restore(VERSION_1, restored)

    assert restored.pools()["found"].replicas == ()


def test_a_pool_that_was_removed_and_added_again_stays_empty():
    first, second = overlay(), overlay()
    first.remove_pool("chat")
    first.set_pool("chat", {"capacity": 1})

    record.restore(record.encode(first), second)

    assert second.pools() == first.pools()
    assert second.pools()["chat"].replicas == ()


def test_an_edited_file_wins_only_where_it_was_edited_as_in_a_reload():
    restored, reloaded = overlay(capacity=5, replicas=[A, {"url": B, "capacity": 1}], retries=0), changed()
    record.rebase(reloaded, restored.config)

    left_out = record.restore(VERSION_1, restored)

    assert left_out == ["`capacity` of pool 'chat'", f"replica {B} of pool 'chat'"]
    assert restored.pools() == reloaded.pools()
    chat = restored.pools()["chat"]
    assert (chat.capacity, chat.timeouts.gap) == (5, 5)
    assert [(each.url, each.drained) for each in chat.replicas] == [(A, True), (B, False), (C, False)]


def test_changes_to_a_pool_that_left_the_file_do_not_bring_it_back():
    restored = Overlay(Config())

    record.restore(VERSION_1, restored)

    assert list(restored.pools()) == ["new"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{"version": 2, "anything": "sk-c"}', "format 2"),
        (VERSION_1[:-20], "damaged"),
        (b"\xff", "damaged"),
        (VERSION_1.replace(b'"gap"', b'"later"'), "does not know"),
        (VERSION_1.replace(b'"api_key"', b'"later"'), "does not know"),
    ],
    ids=["newer", "cut short", "not text", "pool setting", "replica setting"],
)
def test_what_cannot_be_read_is_refused_whole(data, cause):
    with pytest.raises(record.Unreadable, match=cause) as raised:
        record.restore(data, overlay())

    assert "sk-c" not in str(raised.value)
