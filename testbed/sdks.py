"""Asks for one streamed answer in any API, through the official SDKs, and gives it in one form."""

import json
from typing import NamedTuple

import httpx2

MODEL = "smol"
PATIENCE_S = 1200  # A real engine on a busy machine is slow.


class Question(NamedTuple):
    """`fields` go into the request as they are. The other members are spelled in each API's way."""

    task: str
    fields: dict
    max_tokens: int = 32
    stop: tuple = ()
    tool: dict | None = None  # Its name, description and parameters.
    must_call: bool = False
    schema: dict | None = None

    def chat(self):
        body = {"messages": [{"role": "user", "content": self.task}], "max_tokens": self.max_tokens}
        return body | _given(
            stop=list(self.stop),
            tools=self.tool and [{"type": "function", "function": self.tool}],
            tool_choice=self.must_call and "required",
            response_format=self.schema
            and {"type": "json_schema", "json_schema": {"name": "answer", "schema": self.schema}},
        )

    def completions(self):
        body = {"prompt": f"Question: {self.task}\nAnswer: Here is", "max_tokens": self.max_tokens}
        return body | _given(stop=list(self.stop))

    def messages(self):
        tool = self.tool and {"name": self.tool["name"], "description": self.tool["description"]}
        return {name: self.chat()[name] for name in ("messages", "max_tokens")} | _given(
            stop_sequences=list(self.stop),
            tools=tool and [tool | {"input_schema": self.tool["parameters"]}],
            tool_choice=self.must_call and {"type": "any"},
            output_config=self.schema and {"format": {"type": "json_schema", "schema": self.schema}},
        )

    def responses(self):
        return {"input": self.task, "max_output_tokens": self.max_tokens, "store": False} | _given(
            tools=self.tool and [{"type": "function", **self.tool}],
            tool_choice=self.must_call and "required",
            text=self.schema and {"format": {"type": "json_schema", "name": "answer", "schema": self.schema}},
        )


class Said(NamedTuple):
    reasoning: str
    text: str
    calls: list  # The name and the arguments of each.
    reason: str
    prompt_tokens: int
    output_tokens: int


class Sdks:
    """`ask` gives None for a stream that ends in an error. The SDKs repeat nothing."""

    def __init__(self, url):
        import anthropic  # They take seconds to import.
        import openai

        limits = httpx2.Limits(max_connections=None)
        self._http = httpx2.AsyncClient(base_url=url, trust_env=False, timeout=None, limits=limits)
        options = {"api_key": "unused", "max_retries": 0, "timeout": PATIENCE_S, "http_client": self._http}
        self._openai = openai.AsyncOpenAI(base_url=f"{url}/v1", **options)
        self._anthropic = anthropic.AsyncAnthropic(base_url=url, **options)
        self._errors = (openai.APIError, anthropic.APIError, httpx2.RemoteProtocolError)

    async def aclose(self):
        await self._http.aclose()

    async def ask(self, api, question, headers):
        common = {"model": MODEL, "extra_body": question.fields, "extra_headers": headers}
        try:
            return await getattr(self, f"_{api}")(question, common)
        except self._errors as error:
            if getattr(error, "status_code", 200) != 200:
                raise
            return None

    async def _chat(self, question, common):
        chunks = await _chunks(self._openai.chat.completions, question.chat() | common)
        deltas = [choice.delta.to_dict() for chunk in chunks for choice in chunk.choices]
        calls = {}
        for call in (call for delta in deltas for call in delta.get("tool_calls") or ()):
            so_far = calls.setdefault(call["index"], {"name": "", "arguments": ""})
            so_far.update({key: so_far[key] + (text or "") for key, text in call["function"].items()})
        return Said(
            "".join(delta.get("reasoning") or delta.get("reasoning_content") or "" for delta in deltas),
            "".join(delta.get("content") or "" for delta in deltas),
            [(call["name"], call["arguments"]) for call in calls.values()],
            *_ending(chunks),
        )

    async def _completions(self, question, common):
        chunks = await _chunks(self._openai.completions, question.completions() | common)
        return Said(
            "", "".join(each.text for chunk in chunks for each in chunk.choices), [], *_ending(chunks)
        )

    async def _messages(self, question, common):
        async with self._anthropic.messages.stream(**question.messages(), **common) as stream:
            message = await stream.get_final_message()
        blocks, usage = message.content, message.usage
        return Said(
            "".join(block.thinking for block in blocks if block.type == "thinking"),
            "".join(block.text for block in blocks if block.type == "text"),
            [(block.name, json.dumps(block.input)) for block in blocks if block.type == "tool_use"],
            f"{message.stop_reason} {message.stop_sequence or ''}".strip(),
            usage.input_tokens + (usage.cache_read_input_tokens or 0),
            usage.output_tokens,
        )

    async def _responses(self, question, common):
        stream = await self._openai.responses.create(**question.responses(), **common, stream=True)
        events = [event async for event in stream]
        reasoning, text = (
            "".join(event.delta for event in events if event.type == f"response.{kind}_text.delta")
            for kind in ("reasoning", "output")
        )
        response = events[-1].response
        assert response.output_text == text
        calls = [(item.name, item.arguments) for item in response.output if item.type == "function_call"]
        usage = response.usage
        return Said(reasoning, text, calls, response.status, usage.input_tokens, usage.output_tokens)

    async def _ollama_chat(self, question, common):
        return await self._ollama("/api/chat", {"messages": question.chat()["messages"]}, question, common)

    async def _ollama_generate(self, question, common):
        return await self._ollama("/api/generate", {"prompt": question.task}, question, common)

    async def _ollama(self, path, prompt, question, common):
        options = question.fields | {"num_predict": question.max_tokens, "stop": question.stop}
        body = {"model": MODEL, "options": options, **prompt, **_given(format=question.schema)}
        answer = await self._http.post(path, json=body, headers=common["extra_headers"])
        *_, last = lines = [json.loads(line) for line in answer.raise_for_status().text.splitlines()]
        text = "".join(
            line["message"]["content"] if "message" in line else line["response"] for line in lines
        )
        return Said("", text, [], last["done_reason"], last["prompt_eval_count"], last["eval_count"])


def _given(**fields):
    return {name: value for name, value in fields.items() if value}


async def _chunks(resource, arguments):
    stream = await resource.create(**arguments, stream=True, stream_options={"include_usage": True})
    chunks = [chunk async for chunk in stream]
    assert len({chunk.id for chunk in chunks}) == 1
    return chunks


def _ending(chunks):
    (reason,) = (each.finish_reason for chunk in chunks for each in chunk.choices if each.finish_reason)
    return reason, chunks[-1].usage.prompt_tokens, chunks[-1].usage.completion_tokens
