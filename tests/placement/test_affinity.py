"""New work spreads over the fleet, and a conversation returns to the replica that holds its cache."""

import collections
import random
import uuid

import pytest

from testbed.canned import TEXT
from testbed.client import statuses
from testbed.prompts import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Conversation, chat, prose
from testbed.replica import MODEL

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
async def shared_stack(lab_for_link, link):
    return await lab_for_link.stack(4, capacity=64, link=link)


async def replicas_for(stack, bodies, **options):
    """Sends the requests one by one, and returns where each went."""
    client = stack.client()
    answers = [await client.post(body, **options) for body in bodies]
    assert {answer.status for answer in answers} == {200}
    return [answer.replica for answer in answers]


def assert_spread(stack, urls, at_least=0.4):
    """Every replica got that fraction of an even share."""
    counts = collections.Counter(urls)
    assert min(counts[url] for url in stack.fleet.urls) >= at_least * len(urls) / len(stack.fleet), counts


async def assert_conversations_stay(stack, turns_of, count=7, **options):
    """`turns_of()` yields one conversation's requests. Their order changes each round, so rotation fails."""
    conversations = [list(turns_of()) for _ in range(count)]
    homes = await replicas_for(stack, [turns[0] for turns in conversations], **options)
    for turn in range(1, len(conversations[0])):
        order = random.Random(turn).sample(range(count), count)
        urls = await replicas_for(stack, [conversations[each][turn] for each in order], **options)
        assert urls == [homes[each] for each in order], f"in turn {turn}"
    return homes


async def test_a_burst_spreads_evenly(stack, client):
    stack.fleet.hold()

    answers = await client.send_many(64)
    await stack.fleet.until_open(64)
    stack.fleet.release()

    assert await statuses(answers) == [200] * 64
    assert_spread(stack, [answer.replica for answer in answers], at_least=0.8)


async def test_unrelated_requests_at_an_idle_fleet_take_turns(stack):
    assert_spread(stack, await replicas_for(stack, [chat() for _ in range(80)]))


async def test_a_later_turn_finds_the_earlier_ones_in_the_replicas_cache(stack, client):
    conversation = Conversation()
    first = await client.post(conversation.next_turn())
    await client.post()

    second = await client.post(conversation.next_turn())

    cached = second.json["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached > 0.9 * first.json["usage"]["prompt_tokens"]


async def test_chats_that_share_a_system_prompt_spread_when_they_start_together(lab, link):
    # Its own stack: from these first tokens the broker may learn that one replica is faster, and favour it.
    stack = await lab.stack(4, capacity=64, link=link)
    system = prose(20_000)
    conversations = [Conversation(system) for _ in range(40)]
    await replicas_for(stack, [Conversation(system).next_turn()])
    stack.fleet.follow(lambda call: call.stream())

    answers = [await stack.client().send(each.next_turn(stream=True)) for each in conversations]
    homes = [(await answer.until_head()).replica for answer in answers]
    stack.fleet.release()

    assert await statuses(answers) == [200] * 40
    assert_spread(stack, homes)
    assert await replicas_for(stack, [each.next_turn() for each in conversations[::-1]]) == homes[::-1]


async def test_chats_that_share_a_system_prompt_spread_when_they_start_one_by_one(stack):
    system = prose(20_000)

    def turns():
        conversation = Conversation(system)
        return [conversation.next_turn() for _ in range(2)]

    assert_spread(stack, await assert_conversations_stay(stack, turns, count=40))


async def test_chats_that_differ_only_after_a_long_common_start_are_told_apart(stack):
    system = prose(100_000)
    tools = [{"type": "function", "function": {"name": "look", "description": prose(3000)}}]

    def turns():
        conversation = Conversation(system)
        for turn in range(6):
            body = conversation.next_turn(tools=tools)
            if turn % 2:
                body["messages"] = [
                    {"content": [{"type": "text", "text": each["content"]}], "role": each["role"]}
                    for each in body["messages"]
                ]
                body = dict(reversed(body.items()))
            yield body

    assert len(set(await assert_conversations_stay(stack, turns, count=20))) > 1


async def test_a_cache_salt_parts_prompts_that_are_otherwise_equal(stack):
    text = prose(8000)

    def turns():
        return [chat(text, cache_salt=uuid.uuid4().hex)] * 3

    assert_spread(stack, await assert_conversations_stay(stack, turns, count=20))


async def test_a_growing_completion_prompt_stays(stack):
    def turns():
        text = prose(24_000)
        return [{"model": MODEL, "prompt": text[:size]} for size in (9000, 15_000, 24_000)]

    await assert_conversations_stay(stack, turns, path=COMPLETIONS)


async def test_a_responses_conversation_that_resends_its_input_stays(stack):
    def turns():
        conversation = Conversation()
        return [{"model": MODEL, "input": conversation.next_turn()["messages"]} for _ in range(3)]

    await assert_conversations_stay(stack, turns, path=RESPONSES)


async def test_an_anthropic_conversation_stays_though_its_billing_line_and_cache_marks_move(stack):
    def turns():
        instructions, history = prose(3000), []
        for _ in range(6):
            question = {"type": "text", "text": prose(3000)}
            billing = f"x-anthropic-billing-header: cc_version=2.1.36; cch={uuid.uuid4().hex[:5]};"
            marked = {"role": "user", "content": [question | {"cache_control": {"type": "ephemeral"}}]}
            system = [{"type": "text", "text": billing}, {"type": "text", "text": instructions}]
            yield {"model": MODEL, "system": system, "messages": [*history, marked]}
            history += [{"role": "user", "content": [question]}, {"role": "assistant", "content": TEXT}]

    await assert_conversations_stay(stack, turns, path=f"{MESSAGES}?beta=true", headers={"x-api-key": "mine"})


async def test_a_chat_stays_though_one_message_holds_half_an_emoji(stack):
    def turns():
        conversation = Conversation()
        yield conversation.next_turn()
        conversation.messages.append({"role": "user", "content": "\ud83d"})
        yield conversation.next_turn()
        yield conversation.next_turn()

    await assert_conversations_stay(stack, turns, path=CHAT)


async def test_a_session_id_keeps_requests_together_that_share_no_text(stack):
    for _ in range(3):
        session = {"x-session-id": uuid.uuid4().hex}
        assert len(set(await replicas_for(stack, [chat() for _ in range(5)], headers=session))) == 1
