"""Makes the outline of a long body: the same JSON object or form, with a mark in place of each long value.

The body goes by block after block, so reading it takes little memory. What capq wants to know or to change is
in the outline, and `fill` then puts the long values back, from the chunks that the client sent.
"""

from __future__ import annotations

import re
import secrets
import string
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, compress, pairwise
from operator import countOf

from msgspec import Struct

from capq.apis import forms

BLOCK_BYTES = 64 << 10
MAX_VALUE_BYTES = 1 << 20  # A longer value of a JSON object becomes a gap.
MAX_OUTLINE_BYTES = 16 << 20
MAX_FIELDS = 10_000

_SIGNS = b"[{]},:"
_SIGN = re.compile(b"[%b]" % re.escape(_SIGNS))
_NO_SIGNS = bytes(set(range(256)) - set(_SIGNS))
_STEPS = bytes.maketrans(_SIGNS, b"\1\1\xff\xff\0\0")  # What each does to the depth, as a signed byte.
_BASE64 = f"{string.ascii_letters}{string.digits}+/=".encode()
_BATCH = re.compile(rb'\s*\[\s*["\[]')


class Opaque(Exception):
    """A body is too costly to read, or is compressed in a way that capq cannot undo."""


class Gap(Struct, gc=False):
    """A part of a body that its outline leaves out."""

    mark: bytes  # A JSON string, which no client can guess.
    start: int
    end: int
    items: int = 0  # About how many texts or lists it has, if it is a list of those.
    media_bytes: int = 0  # About how much of it is an image or a file in base64.


class Outline:
    """The outline of a body, or of its start. Making it raises `Opaque`."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self.text = bytearray()
        self.gaps: list[Gap] = []
        self.size = 0  # Of the body.
        self._is_in_gap = False
        blocks = _blocks(chunks)
        first = next(blocks, b"")
        opening = first.removeprefix(b"\xef\xbb\xbf").lstrip()
        if delimiter := forms.delimiter_of(first):
            self._read_form(chain([first], blocks), delimiter)
        elif opening[:1] in (b"{", b"") and b"\0" not in first[:4]:
            self._read_object(chain([first], blocks))
        elif opening.lstrip(b"\0\xfe\xff \t\r\n")[:1] in (b"{", b""):  # Python reads JSON in UTF-16 too.
            raise Opaque
        else:
            self.size = len(first) + sum(map(len, blocks))

    def _read_form(self, blocks: Iterator[bytes], delimiter: bytes) -> None:
        """Leaves out each block that is far from where a part begins or ends."""
        before = delimiter
        for block, after in pairwise(chain(blocks, [delimiter])):
            if delimiter in before + block + after:
                self._is_in_gap = False
            elif not self._is_in_gap:
                self._open_gap(len(self.text))
            self._add(before := block)

    def _read_object(self, blocks: Iterator[bytes]) -> None:
        """Finds the object's own colons and commas. Python code runs only for those, and once a block."""
        depth, value_at, signs_left, is_batch = 0, 0, 3 * MAX_FIELDS, False
        for block, bare in _without_strings(blocks):
            signs = bare.translate(None, _NO_SIGNS)
            depths = list(accumulate(memoryview(signs.translate(_STEPS)).cast("b"), initial=depth))[1:]
            depth, start = depths[-1] if depths else depth, 0
            if min(depths, default=2) < 2:
                outer = compress(zip(_SIGN.finditer(bare), depths, strict=True), map((2).__gt__, depths))
                for sign, depth_after in outer:
                    if (signs_left := signs_left - 1) < 0:
                        raise Opaque
                    if sign[0] in b",:" or depth_after < 1:
                        self._add(block[start : sign.start()])
                        self._is_in_gap, start = False, sign.start()
                        value_at = len(self.text) + 1 if sign[0] == b":" else 0
            self._add(block[start:])
            if self._is_in_gap:
                gap = self.gaps[-1]
                gap.items += is_batch and countOf(compress(depths, map(ord(",").__eq__, signs)), 2)
                gap.media_bytes += 0 if block.translate(None, _BASE64) else len(block)
            elif value_at and len(self.text) - value_at > MAX_VALUE_BYTES:
                is_batch = _BATCH.match(self.text, value_at) is not None
                self._open_gap(value_at)
                self.gaps[-1].items = int(is_batch)

    def _open_gap(self, at: int) -> None:
        """Leaves out its text from `at` on, and all that is added until the gap ends."""
        mark = b'"%b"' % secrets.token_hex(16).encode()
        self.gaps.append(Gap(mark, self.size - (len(self.text) - at), self.size))
        self.text[at:], self._is_in_gap = mark, True

    def _add(self, data: bytes) -> None:
        self.size += len(data)
        if self._is_in_gap:
            self.gaps[-1].end = self.size
        elif len(self.text) > MAX_OUTLINE_BYTES:
            raise Opaque
        else:
            self.text += data


def fill(text: bytes, gaps: Sequence[Gap], chunks: Sequence[bytes]) -> list[bytes]:
    """Gives the body of an outline that may have been edited. It shares the chunks, and copies few bytes."""
    if not gaps:
        return [text]
    by_mark, ends = {gap.mark: gap for gap in gaps}, list(accumulate(map(len, chunks)))
    filled = []
    for piece in re.split(b"(%b)" % b"|".join(by_mark), text):
        if gap := by_mark.get(piece):
            for index in range(bisect_right(ends, gap.start), bisect_left(ends, gap.end) + 1):
                at = ends[index] - len(chunks[index])
                filled.append(chunks[index][max(0, gap.start - at) : gap.end - at])
        else:
            filled.append(piece)
    return filled


def _blocks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        rest += chunk
        whole = len(rest) - len(rest) % BLOCK_BYTES
        yield from (rest[at : at + BLOCK_BYTES] for at in range(0, whole, BLOCK_BYTES))
        rest = rest[whole:]
    yield rest


def _without_strings(blocks: Iterable[bytes]) -> Iterator[tuple[bytes, bytes]]:
    """Yields each block of JSON, and a copy that has zeros in place of what is inside strings."""
    is_inside, escape = False, b""
    for block in blocks:
        plain = (escape + block).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        parts = plain[len(escape) :].split(b'"')
        inside = slice(0 if is_inside else 1, None, 2)
        parts[inside] = map(bytes, map(len, parts[inside]))
        is_inside, escape = is_inside ^ (len(parts) % 2 == 0), b"\\" * plain.endswith(b"\\")
        yield block, b'"'.join(parts)
