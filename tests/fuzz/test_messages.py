"""The codec and the two state machines, against a peer that says anything."""

from enum import IntEnum
from typing import get_args, get_origin, get_type_hints

import msgspec
from google.protobuf.message import DecodeError
from hypothesis import example, given
from hypothesis import strategies as st

from capq.protocol import codec
from capq.protocol.messages import BrokerMessage, FrontendMessage, Grant, Hello, Message
from testbed.core.stage import MARGIN, POOL, A, B, BrokerStage, Peer, SessionStage, T, acquire
from tests.fuzz.strategies import mutated

# Few values, so that messages refer to each other.
BY_TYPE = {
    bool: st.booleans(),
    int: st.sampled_from([0, 1, 2, (1 << 32) - 1]),
    float: st.sampled_from([0.0, 0.5, -1.0, 1e300, float("inf"), float("nan")]),
    str: st.sampled_from(["", A, B, POOL, "ann", "http://localhost", "\0é"]),
    bytes: st.binary(max_size=8),
}
signed = st.sampled_from([-(1 << 31), -1, 0, 1, (1 << 31) - 1])
BY_FIELD = {
    "pool": st.sampled_from([POOL, POOL, POOL, "", "other"]),
    "priority": signed,
    "max_priority": signed,
}
blocks = st.lists(
    st.tuples(st.sampled_from([b"a" * 8, b"b" * 8]), st.sampled_from([0, 1, 512, 4096, (1 << 32) - 1])),
    max_size=3,
)


def anything(hint):
    """Whatever protobuf can carry."""
    if get_origin(hint) is tuple:
        return st.lists(anything(get_args(hint)[0]), max_size=2).map(tuple)
    if get_origin(hint) is dict:
        return st.dictionaries(*map(anything, get_args(hint)), max_size=2)
    if issubclass(hint, IntEnum):
        return st.sampled_from(hint)
    return any_message(hint) if issubclass(hint, Message) else BY_TYPE[hint]


def any_message(kind):
    """It sets only a few fields, since one bad value would often hide all the others."""
    fields = {name: anything(hint) for name, hint in get_type_hints(kind).items()}
    fields |= {name: values for name, values in BY_FIELD.items() if name in fields}
    always = {name for name in ("lease", "pool") if name in fields}
    always |= {each.name for each in msgspec.structs.fields(kind) if each.required}

    @st.composite
    def message(draw):
        names = always | (draw(st.sets(st.sampled_from(list(fields)), max_size=3)) if fields else set())
        values = {}
        if "block_hashes" in fields:
            drawn = draw(blocks)
            values["block_hashes"] = b"".join(block for block, _ in drawn)
            values["block_ends"] = b"".join(end.to_bytes(4, "little") for _, end in drawn)
        return kind(**values | {name: draw(fields[name]) for name in sorted(names)})

    return message()


frontend_messages = st.one_of(map(anything, get_args(FrontendMessage)))
broker_messages = st.one_of(map(anything, get_args(BrokerMessage)))
batches = st.lists(frontend_messages, min_size=1, max_size=3)


def over_the_wire(coder, messages):
    return [message for data in coder.encode(messages) for message in coder.decode(data)]


@given(
    mutated(batches.map(lambda batch: b"".join(codec.to_broker.encode(batch))), [b"\x0a\x00", b"\xff" * 9])
)
def test_any_bytes_are_refused_or_give_messages_that_could_be_sent(data):
    for coder in (codec.to_broker, codec.to_frontend):
        try:
            messages = coder.decode(data)
        except DecodeError:
            continue
        assert list(map(type, over_the_wire(coder, messages))) == list(map(type, messages))


@given(st.lists(batches, min_size=2, max_size=6))
def test_the_broker_outlives_any_session_with_all_its_slots(batches):
    broker = BrokerStage({A: 1, B: 1}, health={"eject_for": 0.1, "slow_start": 0})
    peer = broker.hello("ann", wants_shares=True)

    for batch in batches:
        if peer.link.closed or isinstance(batch[0], Hello):
            peer = Peer(broker)
        peer.says(*over_the_wire(codec.to_broker, batch))
        broker.wait(0.1)
        over_the_wire(codec.to_frontend, peer.inbox)
    broker.wait(T + MARGIN + 0.1, silent=broker.peers)

    assert {each.url: each.in_flight for each in broker.core.views.replicas(broker.now)} == {A: 0, B: 0}
    bob = broker.hello("bob", waiting=tuple(acquire(lease) for lease in range(3)))
    assert sorted(grant.replica for grant in bob.hears(Grant)) == [A, B]


@given(st.lists(broker_messages | st.sampled_from(["ask", "break", "wait"]), min_size=3, max_size=12))
@example([Grant(2, A), Grant(1, A, prefill_replica=B)])
def test_a_session_keeps_its_own_counts_whatever_the_broker_says(steps):
    worker = SessionStage(shares={A: 1})
    claims = [worker.asks(), worker.asks()]

    for step in steps:
        if step == "ask":
            claims.append(worker.asks())
        elif step == "break":
            worker.stream_breaks()
            worker.connect()
        elif step == "wait":
            worker.wait(1)
        else:
            worker.hears(*over_the_wire(codec.to_frontend, [step]))
        over_the_wire(codec.to_broker, worker.session.outbox)
    for claim in claims:
        worker.releases(claim)

    session = worker.session
    assert (session.waiting, session.running, any(session.shares.in_use.values())) == ({}, {}, False)
