"""Gives h2 the compiled HPACK coder of the library jh2, in place of its own, which is plain Python."""

from __future__ import annotations

from typing import Final

from h2.exceptions import DenialOfServiceError, ProtocolError
from jh2 import _hazmat as compiled_hpack

_NOT_INDEXED: Final = frozenset(
    [b"x-request-id", b"content-length", b"date", b"traceparent", b"authorization"]
)
_MAX_INTEGER_BYTES: Final = 5


class HeaderEncoder:
    """Keeps one-off values out of the table."""

    def __init__(self) -> None:
        self._encoder = compiled_hpack.Encoder()

    @property
    def header_table_size(self) -> int:
        return self._encoder.header_table_size

    @header_table_size.setter
    def header_table_size(self, size: int) -> None:
        if size != self._encoder.header_table_size:  # jh2 would announce even that, after it is outdated.
            self._encoder.header_table_size = size

    def encode(self, headers: list[tuple[bytes, bytes]]) -> bytes:
        return self._encoder.encode([(name, value, name in _NOT_INDEXED) for name, value in headers], False)


class HeaderDecoder:
    def __init__(self, max_bytes: int) -> None:
        self._decoder = compiled_hpack.Decoder(max_bytes)

    def decode(self, data: bytes | bytearray | memoryview, raw: bool) -> list[tuple[object, object]]:
        block = bytes(data)
        _require_whole_fields(block)
        try:
            return [(name, value) for name, value, _ in self._decoder.decode(block, raw)]
        except compiled_hpack.OversizedHeaderListError as error:
            raise DenialOfServiceError(str(error)) from None
        except compiled_hpack.HPACKError as error:
            raise ProtocolError(str(error)) from None


def _require_whole_fields(block: bytes) -> None:
    """jh2 would panic on a field that is cut off, and write that to the log. RFC 7541, 6, has the layout."""
    at = 0
    while at < len(block):
        kind = block[at]
        index, at = _integer(
            block, at, 127 if kind >= 128 else 63 if kind >= 64 else 31 if kind >= 32 else 15
        )
        if kind < 32 or 64 <= kind < 128:  # It spells out its value, and its name unless that has an index.
            for _ in range(1 if index else 2):
                length, at = _integer(block, at, 127)
                at += length
    if at > len(block):
        raise ProtocolError("a header is cut off")


def _integer(block: bytes, at: int, mask: int) -> tuple[int, int]:
    """Reads a number that begins in the bits of `mask`. Gives it, and the place after it."""
    number = shift = 0
    for place in range(at, min(at + _MAX_INTEGER_BYTES, len(block))):
        if place == at:
            number = block[place] & mask
            is_last = number < mask
        else:
            number += (block[place] & 127) << shift
            is_last, shift = block[place] < 128, shift + 7
        if is_last:
            return number, place + 1
    raise ProtocolError("a number in a header is cut off, or too large")
