"""What capq learns of a server from its errors, and what it takes out of a conversation that crosses."""

import json
import uuid

import pytest

from testbed.chat_only import chat_only, chats_at, refusing, saying, text
from testbed.prompts import CHAT, MESSAGES, RESPONSES
from testbed.replica import Call
from tests.translation.clients import QUESTION, body_for, new_name, post

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("route", [MESSAGES, RESPONSES])]

SEAL = "EqQBCkYIBxgCKkD" * 20
SIGNERS = ("provider", "engine", "capq")
FINE = saying(text("Fine."))


def paths_at(replica):
    return [call.path for call in replica.arrivals]


async def test_a_server_that_has_the_api_gets_the_bytes(lab, route):
    stack = await lab.stack()
    body = json.dumps(body_for(route, container="what no chat has"), indent=3).encode()
    reply = b'{ "id":"as it was written" }'
    stack.replica.script = lambda call: call.reply(200, reply)

    answer = await stack.client().post(body, path=route)

    assert [(call.path, call.body) for call in stack.replica.arrivals] == [(route, body)]
    assert answer.body == reply


@pytest.mark.parametrize("status", [404, 405, 501])
async def test_a_lacking_api_is_tried_once(stack, provider, route, status):
    provider.script = lambda call: FINE(call) if call.path == CHAT else call.reply(status, b"No such page.")
    body = body_for(route, model=new_name("hosted"))

    assert [(await post(stack, route, body)).status for _ in range(3)] == [200] * 3

    assert paths_at(provider) == [route, CHAT, CHAT, CHAT]


async def test_a_404_about_the_model_is_no_lacking_api(stack, provider, route):
    provider.script = refusing(404, "The model `hosted` does not exist.")

    answer = await post(stack, route, body_for(route, model=new_name("hosted")))

    assert (answer.status, paths_at(provider)) == (404, [route])


async def test_a_404_on_both_routes_is_not_remembered(stack, provider, route):
    body = body_for(route, model=new_name("hosted"))
    provider.script = refusing(404, "Not Found")
    assert (await post(stack, route, body)).status == 404
    provider.script = Call.answer

    assert (await post(stack, route, body)).status == 200

    assert paths_at(provider) == [route, CHAT, route]


def reasoning(route, signer):
    """A block of reasoning, as a provider or an engine gives it."""
    if route == MESSAGES:
        signature = {"provider": SEAL, "engine": str(uuid.UUID(int=1)), "capq": ""}[signer]
        return {"type": "thinking", "thinking": f"Thought of {signer}.", "signature": signature}
    thought = [{"type": "reasoning_text", "text": f"Thought of {signer}."}]
    if signer == "provider":
        return {"type": "reasoning", "summary": thought, "encrypted_content": SEAL}
    return {"type": "reasoning", "summary": [], "content": thought}


def crossing(route, model):
    """A conversation in which a provider, an engine and capq have each signed one turn."""
    turns = list(QUESTION)
    for signer in SIGNERS:
        block, said = reasoning(route, signer), f"Words of {signer}."
        if route == MESSAGES:
            turns += [{"role": "assistant", "content": [block, {"type": "text", "text": said}]}, *QUESTION]
        else:
            turns += [block, {"role": "assistant", "content": said}, *QUESTION]
    return body_for(route, model=model, **{"messages" if route == MESSAGES else "input": turns})


def thoughts_in(call):
    assert all(f"Words of {signer}.".encode() in call.body for signer in SIGNERS)
    return [signer for signer in SIGNERS if f"Thought of {signer}.".encode() in call.body]


async def test_a_provider_gets_only_the_reasoning_that_is_sealed(stack, provider, route):
    assert (await post(stack, route, crossing(route, new_name("abroad")))).status == 200

    (call,) = provider.arrivals
    assert (call.path, thoughts_in(call)) == (route, ["provider"])
    assert SEAL.encode() in call.body


async def test_an_engine_gets_no_sealed_reasoning(stack, server, route):
    assert (await post(stack, route, crossing(route, "home"))).status == 200

    (call,) = server.arrivals
    assert (call.path, thoughts_in(call)) == (route, ["engine", "capq"])
    assert SEAL.encode() not in call.body


async def test_a_chat_gets_no_sealed_reasoning(stack, provider, route):
    provider.script = chat_only(FINE)

    assert (await post(stack, route, crossing(route, new_name("hosted")))).status == 200

    assert thoughts_in(provider.arrivals[-1]) == ["engine", "capq"]


async def test_a_seal_that_a_provider_refuses_is_taken_out_for_that_request_alone(stack, provider, route):
    words = {
        MESSAGES: "messages.1.content.0: Invalid `signature` in `thinking` block",
        RESPONSES: "The encrypted content for item rs_1 could not be verified.",
    }
    provider.script = lambda call: refusing(400, words[route])(call) if thoughts_in(call) else call.answer()
    body = crossing(route, new_name("abroad"))

    assert [(await post(stack, route, body)).status for _ in range(2)] == [200, 200]

    assert [thoughts_in(call) for call in provider.arrivals] == [["provider"], []] * 2


async def test_a_refusal_that_no_version_ends_reaches_the_client(stack, provider, route):
    provider.script = refusing(400, "Invalid `signature` in `thinking` block")

    answer = await post(stack, route, crossing(route, new_name("hosted")))

    assert (answer.status, answer.error) == (400, "Invalid `signature` in `thinking` block")
    assert len(provider.arrivals) == 2


async def test_fields_that_a_provider_refuses_are_renamed_or_left_out(stack, provider, route, streams):
    def strict(call):
        if "max_tokens" in call.json:
            words = "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
        elif "reasoning_effort" in call.json:
            words = "Unrecognized request argument supplied: reasoning_effort"
        else:
            return FINE(call)
        return refusing(400, words)(call)

    provider.script = chat_only(strict)
    effort = {"effort": "low"}
    fields = (
        {"output_config": effort} if route == MESSAGES else {"reasoning": effort, "max_output_tokens": 64}
    )
    body = body_for(route, model=new_name("hosted"), stream=streams, **fields)

    for answer in [await post(stack, route, body) for _ in range(2)]:
        assert (answer.status, answer.headers["x-capq-left-out"]) == (200, "reasoning_effort")

    assert [each.get("max_completion_tokens") for each in chats_at(provider)] == [None, 64, 64, 64]


async def test_an_effort_that_is_refused_costs_no_other_request_its_own(stack, provider, route):
    words = "'reasoning_effort' does not support 'none'. Supported values are: 'low', 'medium', and 'high'."
    provider.script = chat_only(
        lambda call: (refusing(400, words) if call.json.get("reasoning_effort") == "none" else FINE)(call)
    )
    model, field = new_name("hosted"), "output_config" if route == MESSAGES else "reasoning"

    for effort in ("none", "high"):
        assert (
            await post(stack, route, body_for(route, model=model, **{field: {"effort": effort}}))
        ).status == 200

    assert [each.get("reasoning_effort") for each in chats_at(provider)] == ["none", None, "high"]
