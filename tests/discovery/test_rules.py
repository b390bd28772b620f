"""What is believed of a source, and what becomes of run-time changes. The tests say what time it is."""

import pytest
from pydantic import ValidationError

from capq.broker.changes.record import rebase
from capq.broker.discovery.membership import Membership
from capq.broker.discovery.registrations import Registrations
from capq.broker.discovery.source import by_key
from capq.broker.overlay import Overlay
from capq.config.pools import ReplicaConfig
from capq.config.schema import Config

A, B, C = (f"http://{name}:8000" for name in "abc")
GRACE_S = 30


def found(*urls):
    return by_key(ReplicaConfig(url=url) for url in urls)


def after(members, now, *, up=(), down=()):
    members.review((dict.fromkeys(up, True) | dict.fromkeys(down, False)).get, now)
    return sorted(members.replicas)


@pytest.fixture
def members():
    return Membership(found(A, B), GRACE_S, now=0)


def test_a_replica_leaves_at_once_while_another_is_up(members):
    members.answered(found(B, C))

    assert after(members, 1, up=[A, B]) == [B, C]
    assert not members.trouble


def test_a_failure_never_takes_a_replica_away(members):
    members.failed("no answer")

    assert after(members, 1e6, down=[A, B]) == [A, B]
    assert members.trouble == "no answer"


def test_an_empty_answer_is_believed_only_after_the_grace_time(members):
    for now in (100, 129):
        members.answered({})
        assert after(members, now, up=[A], down=[B]) == [A, B]
        assert "names no replica" in members.trouble

    assert after(members, 130, up=[A]) == []
    assert not members.trouble


def test_an_empty_answer_is_believed_as_soon_as_the_replicas_are_down(members):
    members.answered({})

    assert after(members, 1, up=[A, B]) == [A, B]
    assert after(members, 2, down=[A, B]) == []


def test_a_good_answer_starts_the_grace_time_anew(members):
    for now, answer in ((0, {}), (20, found(A, B)), (25, {}), (50, {})):
        members.answered(answer)

        assert after(members, now, up=[A, B]) == [A, B]


def test_a_wholly_new_list_replaces_the_old_once_one_of_it_is_up(members):
    members.answered(found(C))

    assert (after(members, 1, up=[A, B]), members.trouble) == ([A, B, C], "")
    assert after(members, 10, up=[A, B], down=[C]) == [A, B, C]
    assert "no replica that is up" in members.trouble
    assert after(members, 11, up=[A, B, C]) == [C]


@pytest.mark.parametrize("first", [lambda m: None, lambda m: m.answered({}), lambda m: m.failed("refused")])
def test_a_new_broker_waits_the_grace_time_for_its_first_replica(first):
    members = Membership({}, GRACE_S, now=0)
    first(members)

    after(members, 29)
    assert not members.is_settled
    after(members, 30)
    assert members.is_settled


def test_registrations_lapse_but_not_because_the_broker_was_stalled():
    pool = Registrations("http", GRACE_S, now=0)
    pool.add(ReplicaConfig(url=A), 1, now=0)
    pool.add(ReplicaConfig(url=B), 1, now=0)

    pool.review(10)
    assert list(pool.replicas) == [A, B]
    assert not pool.add(ReplicaConfig(url=B), 5, now=10.1)
    pool.review(11)
    assert list(pool.replicas) == [B]


@pytest.fixture
def overlay():
    pool = {"discovery": {"dns": "gpu:8000"}, "replicas": [{"url": C, "capacity": 3}]}
    overlay = Overlay(Config.model_validate({"pools": {"chat": pool}}))
    assert overlay.pools()["chat"].is_discovering
    overlay.set_discovered("chat", found(A, B, C), is_settled=True)
    return overlay


def entries(overlay):
    return {each.url: (each.capacity, each.drained) for each in overlay.pools()["chat"].replicas}


def test_changes_amend_discovered_replicas_through_answers_and_reloads(overlay):
    overlay.set_replica("chat", {"url": A, "drained": True})
    overlay.set_replica("chat", {"url": A, "capacity": 7})
    overlay.remove_replica("chat", B)
    overlay.set_discovered("chat", found(C, B, A), is_settled=True)
    rebase(overlay, overlay.config)

    assert entries(overlay) == {A: (7, True), C: (3, False)}
    overlay.set_replica("chat", {"url": B})
    assert entries(overlay)[B] == (None, False)


def test_a_change_does_not_keep_a_replica_that_discovery_drops(overlay):
    overlay.set_replica("chat", {"url": A, "capacity": 7})
    overlay.set_replica("chat", {"url": "http://added:8000"})
    overlay.set_discovered("chat", {}, is_settled=True)

    assert list(entries(overlay)) == [C, "http://added:8000"]
    assert overlay.changed_but_absent("chat") == [A]


def test_a_caller_cannot_make_the_broker_read_a_file(overlay):
    with pytest.raises(ValidationError, match="only the broker's configuration"):
        overlay.set_pool("other", {"discovery": {"file": "notes.txt"}})


@pytest.mark.parametrize(
    ("discovery", "message"),
    [
        ({}, "exactly one of"),
        ({"file": "replicas", "dns": "gpu:8000"}, "exactly one of"),
        ({"dns": "10.0.0.1:8000"}, "no name to look up"),
        ({"srv": "_llm._tcp.test:8000"}, "leave the port out"),
        ({"dns": "gpu:8000", "nameservers": "ns.test"}, "expected an IP address"),
        ({"file": "replicas", "nameservers": "::1"}, "needs `dns` or `srv`"),
        ({"kubernetes": {"service": "models/vllm"}}, "expected one name"),
    ],
)
def test_bad_settings_name_their_cause(discovery, message):
    with pytest.raises(ValidationError, match=message):
        Config.model_validate({"pools": {"chat": {"discovery": discovery}}})
