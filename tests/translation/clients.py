"""Asks in Messages or in Responses, and gives either answer in one form."""

import json
import uuid
from typing import NamedTuple

import anthropic
import httpx2
import openai

from testbed.prompts import MESSAGES, RESPONSES
from testbed.replica import MODEL

KEY = "the-teams-own-key"
QUESTION = [{"role": "user", "content": "Hello?"}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
ERRORS = (anthropic.APIError, openai.APIError)


class Said(NamedTuple):
    parts: list  # In order: ("text", words), ("reasoning", words), or a tool's name and its arguments.
    call_ids: list
    ending: str
    usage: tuple  # The tokens of the prompt, those of them that were cached, and those of the output.
    history: list  # The answer as a later request repeats it.


class _Client:
    def __init__(self, url, streams):
        self._url, self._streams = url, streams
        self._http = httpx2.AsyncClient(trust_env=False, verify=False)
        self._options = {"api_key": KEY, "max_retries": 0, "http_client": self._http}

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self._http.aclose()


class MessagesClient(_Client):
    @staticmethod
    def tool(name):
        return {"name": name, "description": "Looks it up.", "input_schema": SCHEMA}

    @staticmethod
    def results(call_ids, content):
        blocks = [{"type": "tool_result", "tool_use_id": each, "content": content} for each in call_ids]
        return [{"role": "user", "content": blocks}]

    async def ask(self, turns=QUESTION, *, model=MODEL, **fields):
        resource = anthropic.AsyncAnthropic(base_url=self._url, **self._options).messages
        request = {"model": model, "messages": turns, "max_tokens": 64, "extra_body": fields}
        if self._streams:
            async with resource.stream(**request) as stream:
                message = await stream.get_final_message()
        else:
            message = await resource.create(**request)
        blocks, usage = [block.to_dict() for block in message.content], message.usage
        cached = usage.cache_read_input_tokens
        return Said(
            [_of_block(block) for block in blocks],
            [block["id"] for block in blocks if block["type"] == "tool_use"],
            message.stop_reason,
            (usage.input_tokens + (cached or 0), cached, usage.output_tokens),
            [{"role": "assistant", "content": blocks}],
        )


class ResponsesClient(_Client):
    @staticmethod
    def tool(name):
        return {"type": "function", "name": name, "description": "Looks it up.", "parameters": SCHEMA}

    @staticmethod
    def results(call_ids, content):
        return [{"type": "function_call_output", "call_id": each, "output": content} for each in call_ids]

    async def ask(self, turns=QUESTION, *, model=MODEL, **fields):
        resource = openai.AsyncOpenAI(base_url=f"{self._url}/v1", **self._options).responses
        request = {"model": model, "input": turns, "max_output_tokens": 64, "extra_body": fields}
        if self._streams:
            async with resource.stream(**request) as stream:
                response = _checked_end([event async for event in stream])
        else:
            response = await resource.create(**request)
        items, usage = [item.to_dict(warnings=False) for item in response.output], response.usage
        return Said(
            [_of_item(item) for item in items],
            [item["call_id"] for item in items if "call_id" in item],
            response.incomplete_details.reason if response.incomplete_details else response.status,
            (usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens),
            items,
        )


def _of_block(block):
    if block["type"] == "tool_use":
        return block["name"], block["input"]
    return ("text", block["text"]) if block["type"] == "text" else ("reasoning", block["thinking"])


def _of_item(item):
    if "call_id" not in item:
        return "text" if item["type"] == "message" else "reasoning", item["content"][0]["text"]
    name = ".".join(filter(None, [item.get("namespace"), item["name"]]))
    if item["status"] == "incomplete":
        return name, None
    return name, item["input"] if item["type"] == "custom_tool_call" else json.loads(item["arguments"])


def _checked_end(events):
    """Gives the last event's response, which the events before it must add up to."""
    response = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert [(item.id, item.status) for item in done] == [(item.id, item.status) for item in response.output]
    for item in (each.to_dict() for each in done):
        deltas = [
            each.delta for each in events if each.type.endswith(".delta") and each.item_id == item["id"]
        ]
        assert "".join(deltas) == (item.get("arguments") or item.get("input") or item["content"][0]["text"])
    return response


def body_for(route, **fields):
    prompt = {MESSAGES: {"messages": QUESTION, "max_tokens": 64}, RESPONSES: {"input": QUESTION}}[route]
    return {"model": MODEL, **prompt, **fields}


async def post(stack, route, body, headers=None):
    """Sends a body as it is, with no SDK."""
    headers = {"authorization": f"Bearer {KEY}", **(headers or {})}
    return await stack.client().post(body, path=route, headers=headers)


def new_name(prefix):
    return f"{prefix}-{uuid.uuid4().hex[:8]}"
