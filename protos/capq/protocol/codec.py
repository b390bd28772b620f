"""Turns batches of session messages into protobuf bytes and back.

Plain messages mirror the protobuf ones field for field, so the conversions are derived from their
definitions, and run mostly in C. Even so, protobuf objects cost an eighth of a request's CPU. So a batch
of only the messages that each request needs is packed: it travels as MessagePack, in one protobuf field.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from itertools import chain, groupby
from operator import attrgetter
from types import GenericAlias
from typing import Any, Generic, TypeVar, get_args, get_origin, get_type_hints

import msgspec
from google.protobuf.message import DecodeError
from msgspec.structs import astuple

from capq.protocol.messages import (
    Acquire,
    BrokerMessage,
    FirstToken,
    FrontendMessage,
    Grant,
    Message,
    Release,
    ReplicaInfo,
    Routes,
)
from capq.v1 import session_pb2

BATCH_BYTES = 1 << 20
# The broker sends every session the same objects of these kinds, so up to KEPT_BYTES of them stay encoded.
_FOR_EVERYONE = (ReplicaInfo, Routes)
KEPT_BYTES = 2 << 20

M = TypeVar("M", bound=Message)
_Convert = Callable[[Any], Any]
_pack = msgspec.msgpack.Encoder().encode


class Codec(Generic[M]):
    def __init__(self, batch_type: Any, kinds: tuple[type[M], ...], packed: tuple[type[M], ...]) -> None:
        self._batch_type = batch_type
        self._fields = {kind: re.sub(r"\B(?=[A-Z])", "_", kind.__name__).lower() for kind in kinds}
        self._decoders = {field: message_decoder(kind) for kind, field in self._fields.items()}
        self._packed = frozenset(packed)
        self._encoded: dict[int, tuple[bytes, M]] = {}
        self._encoded_bytes = 0
        fields: list[Any] = [(self._fields[kind], GenericAlias(tuple, (kind, ...)), ()) for kind in packed]
        run: Any = msgspec.defstruct("Run", fields, gc=False)
        self._unpack = msgspec.msgpack.Decoder(list[run]).decode

    def encode(self, messages: Sequence[M], *, packs: bool = True) -> Iterator[bytes]:
        """Encodes messages as one batch or several, since an oversized one would end the whole stream."""
        runs = groupby(messages, type)
        if packs and self._packed.issuperset(map(type, messages)):
            packed = _pack([{self._fields[kind]: list(run)} for kind, run in runs])
            data = self._batch_type(packed=packed).SerializeToString()
        else:  # two protobuf batches, one after the other, are one batch
            data = b"".join(
                b"".join(map(self._encode_once, run)) if kind in _FOR_EVERYONE else self._serialize(run)
                for kind, run in runs
            )
        if len(data) <= BATCH_BYTES or len(messages) == 1:
            yield data
            return
        step = max(1, len(messages) * BATCH_BYTES // len(data) // 2)
        for start in range(0, len(messages), step):
            yield from self.encode(messages[start : start + step], packs=packs)

    def _serialize(self, messages: Iterable[M]) -> bytes:
        envelopes = [{self._fields[type(each)]: each} for each in messages]
        batch = self._batch_type(messages=msgspec.to_builtins(envelopes, builtin_types=(bytes,)))
        data: bytes = batch.SerializeToString()
        return data

    def _encode_once(self, message: M) -> bytes:
        if known := self._encoded.get(id(message)):
            return known[0]
        if self._encoded_bytes > KEPT_BYTES:
            self._encoded, self._encoded_bytes = {}, 0
        data = self._serialize([message])
        self._encoded[id(message)] = data, message  # while it is kept, nothing else can have its id
        self._encoded_bytes += len(data)
        return data

    def decode(self, data: bytes) -> list[M]:
        """Gives the messages of one batch. Raises protobuf's DecodeError."""
        return self.messages_of(self._batch_type.FromString(data))

    def messages_of(self, batch: Any) -> list[M]:
        decoders = self._decoders
        if packed := batch.packed:
            try:
                return list(chain.from_iterable(chain.from_iterable(map(astuple, self._unpack(packed)))))
            except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
                raise DecodeError(str(error)) from None
        return [
            decoders[field](getattr(envelope, field))
            for envelope in batch.messages
            if (field := envelope.WhichOneof("kind"))
        ]


def with_gap(batch: bytes, gap_s: float) -> bytes:
    """Adds to a batch of the broker's the gap that it asks for between the frontend's batches."""
    return batch + session_pb2.SessionResponse(batch_gap_s=gap_s).SerializeToString() if gap_s else batch


def decode_with_gap(data: bytes) -> tuple[list[BrokerMessage], float]:
    """Decodes a batch of the broker's, and the gap that it asks for. Raises protobuf's DecodeError."""
    batch = session_pb2.SessionResponse.FromString(data)
    return to_frontend.messages_of(batch), batch.batch_gap_s


def message_decoder(kind: type[M]) -> Callable[[Any], M]:
    """Gives the function that turns a protobuf message into its plain one."""
    names, hints = kind.__struct_fields__, get_type_hints(kind)
    read: _Convert = (
        attrgetter(*names) if len(names) > 1 else lambda source: [getattr(source, n) for n in names]
    )
    converters = [(index, c) for index, name in enumerate(names) if (c := _converter(hints[name]))]

    def decode(source: Any) -> M:
        values = list(read(source))
        for index, convert in converters:
            values[index] = convert(values[index])
        return kind(*values)

    return decode if converters else lambda source: kind(*read(source))


def _converter(hint: Any) -> _Convert | None:
    """Gives the function that makes a field's value plain, or None for a scalar, which needs none."""
    if get_origin(hint) is dict:
        return dict
    if get_origin(hint) is tuple:
        convert = _converter(get_args(hint)[0])
        return lambda items: tuple(map(convert, items) if convert else items) if items else ()
    if issubclass(hint, IntEnum):
        members = {member.value: member for member in hint}
        return lambda number: members.get(number, members[0])
    return message_decoder(hint) if issubclass(hint, Message) else None


to_broker: Codec[FrontendMessage] = Codec(
    session_pb2.SessionRequest, get_args(FrontendMessage), (Acquire, FirstToken, Release)
)
to_frontend: Codec[BrokerMessage] = Codec(session_pb2.SessionResponse, get_args(BrokerMessage), (Grant,))
