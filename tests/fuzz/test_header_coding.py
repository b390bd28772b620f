"""HTTP/2's coding of headers, which comes from jh2, against the one that h2 brings."""

from contextlib import suppress

import hpack
import pytest
from h2.exceptions import DenialOfServiceError, ProtocolError
from hypothesis import given, settings
from hypothesis import strategies as st

from capq.net.http2_headers import HeaderDecoder, HeaderEncoder
from tests.fuzz.strategies import mutated

MAX_BYTES = 64 << 10
# Table sizes, integers that never end or overflow, an index past the table, and Huffman's end mark.
SYNTAX = [
    b"\x20",
    b"\x3f\xe1\x7f",
    b"\xff" * 12,
    b"\x7f" + b"\x80" * 30,
    b"\x80",
    b"\xfe",
    b"\x84\xff\xff\xff\xff",
]

names = st.sampled_from([b":status", b":path", b"authorization", b"date", b"cookie", b"x-own"])
values = st.sampled_from([b"", b"200", b"/", b"v" * 3000, b"v" * 5000]) | st.binary(max_size=8)
heads = st.lists(st.tuples(names, values), max_size=5)
table_sizes = st.none() | st.sampled_from([0, 1, 64, 4096])
conversations = st.lists(st.tuples(table_sizes, heads), max_size=6)
many = settings(max_examples=5 * settings().max_examples)


@many
@given(conversations)
def test_a_peer_reads_what_was_written_as_it_resizes_the_table(conversation):
    encoder, decoder = HeaderEncoder(), hpack.Decoder(MAX_BYTES)
    for size, head in conversation:
        if size is not None:
            encoder.header_table_size = decoder.max_allowed_table_size = size
        assert decoder.decode(encoder.encode([(b":status", b"200"), *head]), raw=True)[1:] == head


@many
@given(conversations, st.booleans())
def test_what_a_peer_wrote_is_read_as_it_resizes_the_table(conversation, huffman):
    encoder, decoder = hpack.Encoder(), HeaderDecoder(MAX_BYTES)
    for size, head in conversation:
        if size is not None:
            encoder.header_table_size = size
        assert decoder.decode(encoder.encode([(b":path", b"/"), *head], huffman), raw=True)[1:] == head


@many
@given(mutated(heads.map(lambda head: hpack.Encoder().encode(head)), SYNTAX))
def test_a_damaged_block_is_refused_or_read_as_a_peer_would(block):
    def read(decoder):
        with suppress(ProtocolError, hpack.HPACKError):
            return decoder.decode(block, raw=True)

    ours, theirs = read(HeaderDecoder(MAX_BYTES)), read(hpack.Decoder(MAX_BYTES))

    assert None in (ours, theirs) or ours == theirs  # jh2 takes some padding that the other refuses.


@pytest.mark.parametrize("sizes", [(4096, 0), (0, 0), (0, 4096)])
def test_a_peer_may_resize_the_table_twice_between_two_heads(sizes):
    encoder, decoder = HeaderEncoder(), hpack.Decoder()
    for size in sizes:
        encoder.header_table_size = decoder.max_allowed_table_size = size

    assert decoder.decode(encoder.encode([(b"x-own", b"v")]), raw=True) == [(b"x-own", b"v")]


def test_a_block_that_is_cut_inside_a_field_is_refused():
    block = hpack.Encoder().encode([(b"x-own", b"v" * 300)])

    for end in range(1, len(block)):
        with pytest.raises(ProtocolError):
            HeaderDecoder(MAX_BYTES).decode(block[:end], raw=True)


def test_a_small_block_cannot_grow_past_the_limit():
    block = hpack.Encoder().encode([(b"x-own", b"v" * 3000)] * 100)

    assert len(block) < 4000
    with pytest.raises(DenialOfServiceError):
        HeaderDecoder(MAX_BYTES).decode(block, raw=True)


def test_a_peer_cannot_ask_for_a_larger_table_than_it_was_offered():
    encoder = hpack.Encoder()
    encoder.header_table_size = 1 << 20

    with pytest.raises(ProtocolError):
        HeaderDecoder(MAX_BYTES).decode(encoder.encode([(b":path", b"/")]), raw=True)
