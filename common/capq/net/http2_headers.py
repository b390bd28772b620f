"""Gives h2 the compiled HPACK coder of the library jh2, in place of its own, which is plain Python."""

from __future__ import annotations

from typing import Final

from h2.exceptions import DenialOfServiceError, ProtocolError
from jh2 import _hazmat as compiled_hpack

_NOT_INDEXED: Final = frozenset(
    [b"x-request-id", b"content-length", b"date", b"traceparent", b"authorization"]
)


class HeaderEncoder:
    """Keeps one-off values out of the table."""

    def __init__(self) -> None:
        self._encoder = compiled_hpack.Encoder()

    @property
    def header_table_size(self) -> int:
        return self._encoder.header_table_size

    @header_table_size.setter
    def header_table_size(self, size: int) -> None:
        self._encoder.header_table_size = size

    def encode(self, headers: list[tuple[bytes, bytes]]) -> bytes:
        return self._encoder.encode([(name, value, name in _NOT_INDEXED) for name, value in headers], False)


class HeaderDecoder:
    def __init__(self, max_bytes: int) -> None:
        self._decoder = compiled_hpack.Decoder(max_bytes)

    def decode(self, data: bytes | bytearray | memoryview, raw: bool) -> list[tuple[object, object]]:
        try:
            return [(name, value) for name, value, _ in self._decoder.decode(bytes(data), raw)]
        except compiled_hpack.OversizedHeaderListError as error:
            raise DenialOfServiceError(str(error)) from None
        except compiled_hpack.HPACKError as error:
            raise ProtocolError(str(error)) from None
