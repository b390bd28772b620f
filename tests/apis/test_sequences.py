"""A request counts for each sequence that it makes an engine run, in load and in its tenant's estimate."""

import pytest

from capq.apis.parsing import BodyQuery, summarize
from testbed.client import statuses
from testbed.posing import posing_as
from testbed.prompts import CHAT, COMPLETIONS, chat
from testbed.replica import MODEL, replying
from testbed.spellings import text_of
from testbed.tenants import signed, start, with_keys

pytestmark = pytest.mark.anyio

TURN = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("body", "count"),
    [
        ({"messages": TURN, "n": 8}, 8),
        ({"messages": TURN, "n": "8"}, 8),
        ({"messages": TURN, "n": 8.0}, 8),
        ({"messages": TURN, "n": 10**400}, 1),
        ({"messages": TURN, "n": "inf"}, 2**32 - 1),
        ({"messages": TURN, "n": -8}, 1),
        ({"messages": TURN, "n": [8]}, 1),
        ({"messages": TURN * 3}, 1),
        ({"messages": [TURN] * 3}, 3),
        ({"prompt": "a", "n": 2, "best_of": 5}, 5),
        ({"prompt": "a", "n_cmpl": 5}, 5),
        ({"prompt": ["a", "b", "c"], "n": 2}, 6),
        ({"prompt": [1, 2, 3]}, 1),
        ({"prompt": [[1, 2], [3]]}, 2),
        ({"text": ["a", "b"], "sampling_params": {"n": 4}}, 8),
        ({"input": TURN * 3}, 1),
    ],
)
def test_choices_and_prompts_are_multiplied(body, count):
    assert (summarize(text_of(body), BodyQuery(generates=True)).prompt.sequences or 1) == count


@pytest.mark.parametrize(
    ("path", "body"),
    [(CHAT, chat(n=4)), (COMPLETIONS, {"model": MODEL, "prompt": list("abcd")})],
    ids=["choices", "prompts"],
)
async def test_they_fill_a_replica_and_a_tenants_bucket(lab, link, path, body):
    pools = {"main": {"replicas": [await posing_as(lab, "vllm")], "capacity": 4}}
    tenants = with_keys(team={"tokens_per_minute": 1, "token_burst": 450}, other={})
    stack = await start(lab, frontends=link == "remote", pools=pools, tenants=tenants)
    client = stack.client()
    stack.replica.hold()

    wide = await client.send(body | {"max_tokens": 100}, path=path, headers=signed("team"))
    await stack.replica.next_call()
    after = await client.send(headers=signed("other"))

    await stack.broker.until(in_flight=1, waiting=1)
    assert (await client.post(chat(max_tokens=100), headers=signed("team"))).status == 429
    stack.replica.release()
    assert await statuses([wide, after]) == [200, 200]


async def test_more_of_them_than_slots_still_run(lab):
    stack = await lab.stack(capacity=2)

    assert await statuses(await stack.client().send_many(3, chat(n=8))) == [200] * 3


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/embed", {"inputs": list("abcd")}),
        ("/", {"inputs": [[1], [2], [3], [4]]}),
        ("/v1/embeddings", {"input": list("abcd")}),
        ("/rerank", {"query": "a", "texts": list("abcd")}),
        ("/similarity", {"inputs": {"source_sentence": "a", "sentences": list("bcd")}}),
    ],
)
async def test_each_input_takes_one_of_teis_permits(lab, path, body):
    tei = await lab.replica()
    tei.routes = {
        "/health": replying(200),
        "/info": replying(200, {"model_type": {"embedding": {}}, "max_concurrent_requests": 4}),
    }
    stack = await lab.stack([tei])
    tei.hold()

    answers = await stack.client().send_many(2, body, path=path)

    await stack.broker.until(in_flight=1, waiting=1)
    await tei.next_call()
    tei.release()
    assert await statuses(answers) == [200, 200]
