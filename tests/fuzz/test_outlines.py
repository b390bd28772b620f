"""A long body is read and edited by its outline. With tiny blocks, any body is long."""

import gzip
import json
import zlib
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from capq.apis import inflating, outline
from capq.apis.editing import Edit, with_model
from capq.apis.parsing import BodyQuery, summarize, summarize_long
from tests.fuzz.strategies import json_values, mutated

TRICKY = ['"', "\\", '\\"', "\\\\", "}", "],", '","model":"x', "{[:", "é\U0001f600", "a" * 90]
UNSAFE = {"kv_transfer_params": {"host": "x"}, "vllm_xargs": {"kv_transfer_params": 1}}

values = json_values(["model", "kv_transfer_params", '"', "\\"], TRICKY)
documents = st.dictionaries(st.sampled_from(["messages", "prompt", "x", '"}', "\\"]), values, max_size=4)
sizes = st.integers(1, 40)


def cut(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def read(body, query, chunk_bytes, block_bytes, value_bytes=40):
    with patch.multiple(outline, BLOCK_BYTES=block_bytes, MAX_VALUE_BYTES=value_bytes):
        return summarize_long(cut(body, chunk_bytes), query)


def edited(body, edit, chunk_bytes, block_bytes):
    summary = read(body, BodyQuery(edit=edit), chunk_bytes, block_bytes)
    return b"".join(outline.fill(summary.edited, summary.gaps, cut(body, chunk_bytes)))


@given(documents, documents, st.sampled_from([None, 1]), st.booleans(), sizes, sizes)
def test_it_is_read_and_edited_as_a_short_one_is(before, after, indent, is_ascii, chunk_bytes, block_bytes):
    document = before | {"model": "old"} | UNSAFE | after
    body = json.dumps(document, indent=indent, ensure_ascii=is_ascii).encode(errors="backslashreplace")
    edit = Edit("new", ("kv_transfer_params", "vllm_xargs.kv_transfer_params", "x"), {"cache_salt": "s"})

    long, short = read(body, BodyQuery(), chunk_bytes, block_bytes), summarize(body, BodyQuery())

    assert (long.size, long.model, long.unsafe_fields) == (len(body), "old", short.unsafe_fields)
    assert json.dumps(json.loads(edited(body, edit, chunk_bytes, block_bytes))) == json.dumps(
        json.loads(edit.apply(body))
    )
    assert edited(body, Edit("new"), chunk_bytes, block_bytes) == with_model(body, "new")


@given(
    mutated(documents.map(lambda each: json.dumps(each | UNSAFE).encode()), [b'"', b"\\", b"}", b","]), sizes
)
def test_no_unsafe_field_that_an_engine_would_see_is_missed(body, block_bytes):
    long = read(body, BodyQuery(), 7, max(4, block_bytes), value_bytes=10)

    assert long.is_opaque or {*long.unsafe_fields} >= {*summarize(body, BodyQuery()).unsafe_fields}


@given(st.integers(0, 900), st.integers(0, 900), sizes)
def test_a_forms_model_is_found_between_its_files(before, after, chunk_bytes):
    def form(model):
        parts = [(b"file", b"\r\n-" * before), (b"model", model), (b"other", b"x" * after)]
        head = b'--b\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'
        return b"".join(head % part for part in parts) + b"--b--\r\n"

    assert read(form(b"old"), BodyQuery(), chunk_bytes, 64).model == "old"
    assert edited(form(b"old"), Edit("newer"), chunk_bytes, 64) == form(b"newer")


@given(st.binary(max_size=20), st.integers(0, 50), sizes, sizes)
def test_a_body_inflates_however_it_is_cut(part, times, chunk_bytes, piece_bytes):
    plain = part * times
    forms = [gzip.compress(plain[:9]) + gzip.compress(plain[9:]), zlib.compress(plain, wbits=-15)]

    with patch.object(inflating, "PIECE_BYTES", piece_bytes):
        for packed in [*forms, zlib.compress(plain)]:
            assert b"".join(inflating.inflate(cut(packed, chunk_bytes))) == plain
