"""The plain messages and their protobuf twins."""

from enum import IntEnum
from typing import get_args, get_origin, get_type_hints

import msgspec
import pytest
from google.protobuf.message import DecodeError

from capq.protocol import codec, messages
from capq.protocol.enums import Outcome
from capq.protocol.messages import (
    Acquire,
    Beat,
    BrokerMessage,
    FirstToken,
    FrontendMessage,
    Grant,
    Message,
    Release,
)
from capq.v1 import session_pb2, usage_pb2

PROTOBUF = session_pb2.DESCRIPTOR
MODULES = {name: each for each in (session_pb2, usage_pb2) for name in each.DESCRIPTOR.message_types_by_name}
ENVELOPES = {"SessionRequest", "SessionResponse", "FrontendMessage", "BrokerMessage"}
KINDS = Message.__subclasses__()
ENUMS = [each for each in vars(messages).values() if isinstance(each, type(IntEnum)) and len(each)]
CODECS = dict.fromkeys(get_args(FrontendMessage), codec.to_broker) | dict.fromkeys(
    get_args(BrokerMessage), codec.to_frontend
)


def unusual(hint, number=1):
    """A value that is no default. Fields differ from each other, so that a swap would show."""
    if get_origin(hint) is tuple:
        return tuple(unusual(get_args(hint)[0], number + offset) for offset in (0, 1))
    if get_origin(hint) is dict:
        return {unusual(get_args(hint)[0], number): unusual(get_args(hint)[1], number + 1)}
    if issubclass(hint, Message):
        return hint(*(unusual(each, number + n) for n, each in enumerate(get_type_hints(hint).values())))
    if issubclass(hint, IntEnum):
        return max(hint)
    return {bool: True, int: number, float: number + 0.5, str: f"é{number}", bytes: b"\0%d" % number}[hint]


def packed_batch(runs):
    return session_pb2.SessionRequest(packed=msgspec.msgpack.encode(runs)).SerializeToString()


def test_each_protobuf_message_and_enum_has_a_plain_twin():
    assert {kind.__name__ for kind in KINDS} == set(MODULES) - ENVELOPES
    assert {enum.__name__ for enum in ENUMS} == set(PROTOBUF.enum_types_by_name)


@pytest.mark.parametrize(
    ("envelope", "union"), [("FrontendMessage", FrontendMessage), ("BrokerMessage", BrokerMessage)]
)
def test_an_envelope_holds_the_same_kinds(envelope, union):
    fields = PROTOBUF.message_types_by_name[envelope].fields

    assert {field.message_type.name for field in fields} == {kind.__name__ for kind in get_args(union)}


@pytest.mark.parametrize("kind", KINDS)
def test_a_message_has_the_same_fields_and_defaults(kind):
    twin = getattr(MODULES[kind.__name__], kind.__name__)()

    assert set(kind.__struct_fields__) == set(twin.DESCRIPTOR.fields_by_name)
    for field in msgspec.structs.fields(kind):
        if field.default is not msgspec.NODEFAULT:
            assert not field.default, field.name
        elif not field.required:
            assert not field.default_factory(), field.name


@pytest.mark.parametrize("enum", ENUMS)
def test_an_enum_has_the_same_members(enum):
    values = PROTOBUF.enum_types_by_name[enum.__name__].values
    prefix = values[0].name.removesuffix("UNSPECIFIED")

    assert {value.name: value.number for value in values} == {prefix + each.name: each for each in enum}


@pytest.mark.parametrize("kind", CODECS)
def test_a_message_comes_back_as_it_was_sent(kind):
    required = {field.name: field.type() for field in msgspec.structs.fields(kind) if field.required}
    sent = [unusual(kind), kind(**required)]

    (data,) = CODECS[kind].encode(sent)

    assert repr(CODECS[kind].decode(data)) == repr(sent)  # so that types count too


@pytest.mark.parametrize("kind", [Acquire, FirstToken, Release])
def test_a_message_means_the_same_packed_or_not(kind):
    (packed,), (mixed,) = (
        codec.to_broker.encode([unusual(kind)]),
        codec.to_broker.encode([unusual(kind), Beat()]),
    )

    assert [bool(session_pb2.SessionRequest.FromString(each).packed) for each in (packed, mixed)] == [
        True,
        False,
    ]
    assert codec.to_broker.decode(packed) == codec.to_broker.decode(mixed)[:1]


def test_a_frontend_that_knows_only_protobuf_can_read_its_grants():
    (data,) = codec.to_frontend.encode([Grant(7, "http://a")], packs=False)

    assert session_pb2.SessionResponse.FromString(data).messages[0].grant.lease == 7


@pytest.mark.parametrize(
    "release", [{"lease": -1}, {"output_tokens": 1 << 32}, {"lease": "1"}, {"outcome": 99}, 5]
)
def test_a_packed_batch_holds_only_values_that_its_fields_may_have(release):
    with pytest.raises(DecodeError):
        codec.to_broker.decode(packed_batch([{"release": [release]}]))


def test_what_a_newer_peer_adds_to_a_packed_batch_is_skipped():
    data = packed_batch([{"novelty": {}}, {"release": [{"lease": 1, "novelty": 1}]}])

    assert codec.to_broker.decode(data) == [Release(1)]


def test_a_large_batch_is_split_and_keeps_its_order():
    sent = [Acquire(lease, block_hashes=bytes(8192 if lease < 500 else 8)) for lease in range(2000)]

    batches = list(codec.to_broker.encode(sent))

    assert len(batches) > 1
    assert max(map(len, batches)) <= codec.BATCH_BYTES
    assert [message for batch in batches for message in codec.to_broker.decode(batch)] == sent


def test_what_a_newer_peer_adds_is_skipped():
    batch = session_pb2.SessionRequest(messages=[{}, {"release": {"lease": 1, "outcome": 99}}, {"beat": {}}])
    batch.messages[0].MergeFromString(b"\xfa\x06\x00")  # field 111, an empty message

    assert codec.to_broker.decode(batch.SerializeToString()) == [Release(1, Outcome.UNSPECIFIED), Beat()]
