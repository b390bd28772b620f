"""What may change between the turns of a conversation without changing its hashes, and what may not."""

import pytest

from capq.apis import prompts
from capq.apis.body import body_of
from capq.protocol.messages import HASH_BYTES, MAX_BLOCKS

TEXT = "All work and no play. " * 200


def hashes(**body):
    return prompts.describe(body_of(body), body.get("model", "")).block_hashes


def user(content):
    return {"role": "user", "content": content}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def test_the_hashes_are_the_same_in_every_process_and_release():
    assert hashes(model="m", messages=[user("Hello")]).hex() == "eba572b301c64a6b"


def test_a_later_turn_continues_the_chain():
    first = hashes(messages=[user(TEXT)])

    assert hashes(messages=[user(TEXT), {"role": "assistant", "content": "Yes"}]).startswith(first)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"messages": [user(TEXT)]}, {"messages": [user([text(TEXT, cache_control={"type": "ephemeral"})])]}),
        ({"messages": [user(TEXT)]}, {"input": TEXT}),
        ({"messages": [user(TEXT)]}, {"messages": [user(TEXT) | {"tool_calls": None, "reasoning": "Hm"}]}),
        (
            {"messages": [user(TEXT)]},
            {"messages": [user([{"type": "thinking", "thinking": "Hm"}, text(TEXT)])]},
        ),
        ({"system": TEXT}, {"system": [text("x-anthropic-billing-header: cch=1f2e;"), text(TEXT)]}),
        ({"tools": [{"name": "f", "b": 1}]}, {"tools": [{"b": 1, "name": "f", "cache_control": {}}]}),
    ],
)
def test_spelling_does_not_matter(one, other):
    assert hashes(**one) == hashes(**other) != b""


@pytest.mark.parametrize("change", [{"model": "other"}, {"cache_salt": "salt"}, {"tools": [{"name": "f"}]}])
def test_what_splits_an_engines_cache_splits_the_chain(change):
    body = {"model": "m", "messages": [user(TEXT)]}

    assert hashes(**body)[:HASH_BYTES] != hashes(**body | change)[:HASH_BYTES]


def test_an_image_counts_by_its_content_but_not_by_its_size():
    one, other = (hashes(messages=[user([{"type": "image_url", "image_url": c * 10**6}])]) for c in "ab")

    assert one != other
    assert len(one) < 10 * HASH_BYTES


def test_a_huge_conversation_keeps_its_start_and_its_end():
    messages = [user(str(number)) for number in range(3000)]
    whole = hashes(messages=messages)

    assert len(whole) == MAX_BLOCKS * HASH_BYTES
    assert whole.startswith(hashes(messages=messages[:1000]))
    assert whole != hashes(messages=messages[:-1])
