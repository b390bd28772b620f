"""Undoes a request's gzip or deflate, piece by piece."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from capq.apis.errors import HttpError
from capq.apis.outline import Opaque

MAX_INFLATED_BYTES = 256 << 20
MAX_GZIP_MEMBERS = 100
PIECE_BYTES = 256 << 10
NOT_COMPRESSED = (b"", b"identity")
ENCODINGS = (*NOT_COMPRESSED, b"gzip", b"x-gzip", b"deflate")

_EITHER_HEADER, _NO_HEADER = zlib.MAX_WBITS | 32, -zlib.MAX_WBITS


def inflate(chunks: Sequence[bytes]) -> Iterator[bytes]:
    """Yields the pieces of a body, or of its start. Raises `Opaque`, or HttpError if it is too large."""
    header_bits, members, size = _header_bits(chunks), 1, 0
    inflater = zlib.decompressobj(header_bits)
    for data in chunks:
        piece = b""
        while data or (piece and not inflater.eof):  # It may hold output back, though it has all the input.
            if inflater.eof:
                if (members := members + 1) > MAX_GZIP_MEMBERS:
                    raise Opaque
                inflater = zlib.decompressobj(header_bits)
            try:
                piece = inflater.decompress(data, PIECE_BYTES)
            except zlib.error:
                raise Opaque from None
            if (size := size + len(piece)) > MAX_INFLATED_BYTES:
                raise HttpError(413, "body_size", f"the body inflates to over {MAX_INFLATED_BYTES >> 20} MiB")
            yield piece
            data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
    if header_bits == _NO_HEADER and not inflater.eof:  # Then only an end shows that it was deflated.
        raise Opaque


def _header_bits(chunks: Sequence[bytes]) -> int:
    """Looks for gzip's header or zlib's. Some clients send `deflate` with neither."""
    try:
        zlib.decompressobj(_EITHER_HEADER).decompress(bytes(islice(chain.from_iterable(chunks), 2)))
    except zlib.error:
        return _NO_HEADER
    return _EITHER_HEADER
