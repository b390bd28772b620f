"""No spelling of a request lets it reserve less than it can cost, or be priced as another model."""

import json

import pytest

from capq.apis.parsing import BodyQuery, summarize
from capq.limits.budgets import Budget
from capq.limits.prices import Price
from capq.protocol.messages import UINT32_MAX, Acquire, ModelPrice
from testbed.engine_stacks import serve
from testbed.engines.ollama import MockOllama
from testbed.prompts import chat
from testbed.tenants import signed, start, status_of, with_keys

CHAT = "/v1/chat/completions"
PRICES = {"cheap*": {"input": 1, "output": 1}, "dear*": {"input": 100, "output": 100}}


@pytest.mark.parametrize(
    ("route", "fields", "limit"),
    [
        (CHAT, {"max_tokens": 7}, 7),
        (CHAT, {"max_completion_tokens": 7, "max_tokens": None}, 7),
        (CHAT, {"max_completion_tokens": 1, "max_tokens": 900}, 900),
        (CHAT, {"max_tokens": 1, "n_predict": 900}, 900),
        (CHAT, {"max_tokens": 1, "n_predict": -1}, 0),
        (CHAT, {"max_completion_tokens": 1, "max_tokens": "900"}, 0),
        (CHAT, {"max_output_tokens": 1}, 0),
        (CHAT, {"n_predict": 1}, 0),
        (CHAT, {"options": {"num_predict": 1}}, 0),
        ("/v1/completions", {"max_completion_tokens": 1, "max_tokens": 900}, 900),
        ("/v1/messages", {"max_completion_tokens": 1, "max_tokens": 900}, 900),
        ("/v1/responses", {"max_output_tokens": 7}, 7),
        ("/v1/responses", {"max_tokens": 1}, 0),
        ("/api/chat", {"options": {"num_predict": 7}}, 7),
        ("/api/chat", {"max_tokens": 1}, 0),
        ("/completion", {"n_predict": 7}, 7),
        ("/generate", {"max_tokens": 1, "sampling_params": {"max_new_tokens": 900}}, 0),
        ("", {"max_output_tokens": 7}, 7),
    ],
)
def test_a_limit_counts_only_if_it_holds_on_any_engine_of_the_route(route, fields, limit):
    query = BodyQuery(generates=True)
    query.route = route
    assert summarize(json.dumps({"prompt": "Hi"} | fields).encode(), query).prompt.max_tokens == limit


@pytest.mark.parametrize("ignored", [{"messages": [{"role": "user", "content": "Hi"}]}, {"prompt": "Hi"}])
def test_a_field_that_the_route_ignores_hides_no_batch(ignored):
    body = json.dumps({"text": ["Hi"] * 50} | ignored).encode()
    assert summarize(body, BodyQuery(generates=True)).prompt.sequences == 50


def test_a_vast_reservation_leaves_the_others_whole():
    budget, price = Budget("team"), Price(ModelPrice(input=1.0, output=10.0))
    small = budget.reserve(Acquire(generates=True, max_tokens=1), price, 100)
    vast = Acquire(generates=True, max_tokens=UINT32_MAX, sequences=UINT32_MAX)

    budget.free(budget.reserve(vast, price, 100), 0)

    assert budget.reserved == small.tokens == 101
    budget.is_money = True
    assert budget.reserved == pytest.approx(small.spend)


@pytest.mark.anyio
@pytest.mark.parametrize("rights", [{}, {"models": ["cheap"]}])
@pytest.mark.parametrize("field", ["model", "Model"])
async def test_ollama_gets_no_second_model_in_another_case(lab, field, rights):
    async with MockOllama(models=["cheap", "dear"]) as engine:
        engine.routes["POST /api/embed"] = lambda job: job.json
        stack = await serve(lab, [engine], tenants=with_keys(team=rights), prices=PRICES)

        body = {field: "cheap", "MODEL": "dear", "input": "Hi"}
        sent = (await stack.client().post(body, path="/api/embed", headers=signed("team"))).json

    assert {name: sent[name] for name in sent if name.lower() == "model"} == {field: "cheap"}


@pytest.mark.anyio
@pytest.mark.parametrize(("model", "status"), [("", 400), ("free", 404), ("dear", 200)])
async def test_naming_a_replica_does_not_make_a_model_free(lab, model, status):
    replicas = [await lab.replica(models=[name]) for name in ("cheap", "dear")]
    stack = await start(
        lab, pools={"main": {"replicas": replicas}}, tenants=with_keys(team={}), prices=PRICES
    )

    headers = signed("team") | {"x-capq-replica": replicas[1].url}
    assert (await stack.client().post(chat() | {"model": model}, headers=headers)).status == status


@pytest.mark.anyio
async def test_a_prompt_in_a_field_that_is_not_hashed_is_reserved_for(lab):
    replica, tenants = await lab.replica(), with_keys(team={"budget": {"tokens": 100_000}})
    stack = await start(lab, pools={"main": {"replicas": [replica]}}, tenants=tenants)
    replica.hold()

    body = chat(max_tokens=1) | {"documents": [{"text": "word " * 8000}]}
    answer = await stack.client().send(body, headers=signed("team"))
    await replica.until_open(1)

    assert (await status_of(stack, "team")).budget.reserved > 40_000
    replica.release()
    assert (await answer).status == 200
