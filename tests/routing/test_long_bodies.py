"""A body of any length is checked and edited in little more memory than it takes itself."""

import gzip
import itertools
import json
import tracemalloc

import pytest

from capq.admission.bodies import LARGE_BODY_BYTES
from capq.apis.editing import Edit
from capq.apis.outline import fill
from capq.apis.parsing import LONG_BODY_BYTES, BodyQuery, summarize_long
from testbed.posing import posing_as
from testbed.prompts import MODEL, chat
from testbed.replica import replying
from testbed.spellings import text_of
from testbed.tenants import signed, start, with_keys

pytestmark = pytest.mark.anyio

CHUNK_BYTES, CHUNKS = 1 << 18, 64
END = b',"kv_transfer_params":{"remote_host":"x"},"model":"short"}'
# The start of a body, what it repeats, and what closes its long field.
SHAPES = {
    "text": (b'{"prompt":"', b"Some words.\\n \xf0\x9f\x98\x80", b'"'),
    "image": (b'{"messages":[{"role":"user","content":[{"type":"image_url","url":"', b"QUJD", b'"}]}]'),
    "messages": (
        b'{"messages":[',
        b'{"role":"user","content":"%b"},' % (b"word " * 200),
        b'{"role":"user"}]',
    ),
    "batch": (b'{"input":[', b'"%b",' % (b"word " * 200), b'""]'),
    "loose JSON": (b'{"x":NaN,"prompt":"\\ud83d', b"word ", b'"'),
}


def chunks_of(shape):
    opening, repeated, closing = SHAPES[shape]
    return [opening, *itertools.repeat(repeated * (CHUNK_BYTES // len(repeated)), CHUNKS), closing + END]


@pytest.mark.parametrize("shape", SHAPES)
def test_reading_and_editing_it_copy_only_a_small_part(shape):
    chunks, edit = chunks_of(shape), Edit(MODEL, ("kv_transfer_params",), {"cache_salt": "s"})
    tracemalloc.start()
    try:
        summary = summarize_long(chunks, BodyQuery(generates=True))
        outline = summarize_long(chunks, BodyQuery(edit=edit))
        edited = fill(outline.edited, outline.gaps, chunks)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert (summary.model, summary.unsafe_fields) == ("short", ("kv_transfer_params",))
    assert b"".join(edited).endswith(SHAPES[shape][2] + b',"model":"%b","cache_salt":"s"}' % MODEL.encode())
    assert peak_bytes < CHUNKS * CHUNK_BYTES / 4


def test_its_text_and_its_prompts_are_counted_and_its_images_are_not():
    text, image = (summarize_long(chunks_of(each), BodyQuery(generates=True)) for each in ("text", "image"))
    batch = summarize_long(chunks := chunks_of("batch"), BodyQuery())

    assert text.prompt.size == pytest.approx(text.size, rel=0.01)
    assert image.prompt.size < image.size / 10
    assert batch.sequences == pytest.approx(len(json.loads(b"".join(chunks))["input"]), rel=0.1)


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    pools = {"main": {"replicas": [await posing_as(shared_lab, "vllm")], "aliases": {"short": MODEL}}}
    budget = {"frontend.limits.waiting_bodies_size": int(1.5 * LONG_BODY_BYTES)}
    return await start(shared_lab, pools=pools, tenants=with_keys(team={}), settings=budget)


@pytest.mark.parametrize("encoding", ["identity", "gzip"])
async def test_it_is_edited_like_any_other_within_a_budget_that_has_no_room_for_a_copy(stack, encoding):
    stack.replica.script = replying(200, {})
    sent = chat("word " * (LONG_BODY_BYTES // 4))
    body = text_of(sent | {"model": "short", "kv_transfer_params": {"remote_host": "x"}})
    body = gzip.compress(body, 1) if encoding == "gzip" else body

    answer = await stack.client().post(body, headers=signed("team", content_encoding=encoding))

    got = stack.replica.arrivals[0].json
    assert (answer.status, bool(got.pop("cache_salt")), got == sent) == (200, True, True)


async def test_an_unsafe_field_cannot_hide_in_a_long_value(stack):
    body = chat(vllm_xargs={"padding": "a" * LONG_BODY_BYTES, "kv_transfer_params": "x"})

    assert (await stack.client().post(body, headers=signed("team"))).status == 400
    assert not stack.replica.arrivals


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
async def test_a_shorter_one_that_has_no_usable_outline_is_edited_whole(stack, encoding):
    stack.replica.script = replying(200, {})
    padding = {"padding": "a" * LARGE_BODY_BYTES}
    body = json.dumps(chat(vllm_xargs=padding | {"kv_transfer_params": "x"})).encode(encoding)

    answer = await stack.client().post(body, headers=signed("team"))

    assert (answer.status, stack.replica.arrivals[0].json["vllm_xargs"] == padding) == (200, True)
