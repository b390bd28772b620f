"""Request bodies: parsing, prompt hashes and the rewriting of aliases."""

import json
import struct

from hypothesis import given
from hypothesis import strategies as st

from capq.apis import editing, prompts
from capq.apis import parsing as bodies
from capq.apis.body import body_of, model_name
from capq.protocol import codec
from capq.protocol.acquires import NO_PROMPT, build_acquire
from capq.protocol.messages import HASH_BYTES, MAX_BLOCKS, PoolRoute, TenantInfo
from tests.fuzz.strategies import json_values, mutated, short_text

TOP_KEYS = [
    *("model", "messages", "input", "prompt", "inputs", "input_ids", "system", "instructions", "tools"),
    *("stream", "max_tokens", "previous_response_id", "cache_salt", "session_id", "conversation", "metadata"),
]
INNER_KEYS = [
    *("role", "content", "type", "text", "tool_calls", "function", "name", "arguments", "input", "output"),
    *("cache_control", "id", "user_id", "model"),
]
WORDS = ["user", "text", "image_url", "thinking", "session", "x-anthropic-billing-header: 1\nhello"]
FORM = b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nold\r\n--b--\r\n'
SYNTAX = [
    b"{",
    b"}",
    b"[",
    b'"',
    b"\\",
    b",",
    b":",
    b"\\ud800",
    b"\xef\xbb\xbf",
    b"\xff",
    b"NaN",
    b"9" * 5000,
]

values = json_values(INNER_KEYS, WORDS)
documents = st.dictionaries(st.sampled_from(TOP_KEYS), values, max_size=4)
any_body = mutated(documents.map(lambda document: json.dumps(document).encode()) | st.just(FORM), SYNTAX)
turns = st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant"]), "content": values})


def described(body):
    model = model_name(body.model)
    return build_acquire(PoolRoute(), TenantInfo(), model, "", prompts.describe(body, model))


def sent_and_received(acquire):
    (data,) = codec.to_broker.encode([acquire])
    return codec.to_broker.decode(data)[0]


@given(any_body)
def test_any_body_gives_an_acquire_that_the_broker_takes(body):
    summary = bodies.summarize(body, bodies.BodyQuery(generates=True))

    acquire = build_acquire(PoolRoute(), TenantInfo(), summary.model, "", summary.prompt or NO_PROMPT)

    assert sent_and_received(acquire) == acquire
    blocks = len(acquire.block_hashes) // HASH_BYTES
    ends = list(struct.unpack(f"<{blocks}I", acquire.block_ends))
    assert blocks <= MAX_BLOCKS
    assert ends == sorted(set(ends))


@given(documents | st.fixed_dictionaries({"messages": st.lists(turns, max_size=3)}), st.booleans())
def test_parsing_agrees_with_the_standard_library(document, with_mark):
    body = json.dumps(document).encode("utf-8-sig" if with_mark else "utf-8")

    assert described(bodies.parse(body)[0]) == described(body_of(document))


@given(st.lists(turns, min_size=1, max_size=3), turns)
def test_a_further_turn_only_extends_the_hashes(earlier, turn):
    before, after = (described(body_of({"messages": each})) for each in (earlier, [*earlier, turn]))

    assert after.block_hashes.startswith(before.block_hashes)
    assert len(after.block_hashes) > len(before.block_hashes)


@given(documents, short_text(5), st.sampled_from([None, 0, 2]), st.booleans())
def test_an_alias_changes_only_the_value_of_the_top_level_model(document, model, indent, is_ascii):
    def spelled(value):
        text = json.dumps(document | {"model": "PLACE"}, indent=indent, ensure_ascii=is_ascii)
        return text.replace('"PLACE"', json.dumps(value, ensure_ascii=False)).encode(
            errors="backslashreplace"
        )

    assert editing.with_model(spelled("alias"), model) == spelled(model)


@given(any_body)
def test_an_alias_is_rewritten_wherever_it_was_read(body):
    document, *_ = bodies.parse(body)

    rewritten = editing.with_model(body, "new")

    if document is not None:
        before, after = (
            json.loads(each.decode("utf-8-sig", "replace"), strict=False) for each in (body, rewritten)
        )
        assert json.dumps(after) == json.dumps(before | {"model": "new"} if "model" in before else before)
    else:
        assert rewritten == body or b"new" in rewritten


@given(documents, st.sampled_from(TOP_KEYS), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_an_edit_changes_only_what_it_names(document, dropped, encoding):
    nested = document | {"options": {"kept": 1, "unsafe": 2}}
    edit = editing.Edit(dropped=(dropped, "options.unsafe"), added={"salt": "x"})

    edited = json.loads(edit.apply(json.dumps(nested).encode(encoding)))

    kept = {name: value for name, value in document.items() if name != dropped}
    assert json.dumps(edited) == json.dumps(kept | {"options": {"kept": 1}, "salt": "x"})
