"""Kills a real engine while it holds streams of the official SDKs, each at another point of its answer."""

import asyncio
import contextlib
import re
import signal
from typing import NamedTuple

import httpx2

from testbed.sockets import LOOPBACK, close_server
from testbed.waiting import eventually

MODEL = "smol"
APIS = ("chat", "completions", "responses", "messages")
PATIENCE_S = 1200  # A real engine on a busy machine is slow.
# Its answers have spaces, blank lines, indentation and characters of several bytes.
TASK = 'Write a Python function named café that prints "déjà vu".'
CODE = 'def café():\n    print("déjà vu")\n\n\ndef thé():\n    print("déjà'

_CUT = re.compile(rb"x-cut-after: (\d+)")
_TEXT_EVENT = re.compile(rb'data: [^\n]*"(?:content|text|delta)": ?"[^"][^\n]*\n\n')


class Said(NamedTuple):
    text: str
    prompt_tokens: int
    output_tokens: int


class Cutter:
    """A relay before an engine. It passes `x-cut-after` events with text, and a part of the next."""

    def __init__(self, engine):
        self.engine = engine
        self.holding = self.inside_characters = 0
        self._links = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._link, LOOPBACK, 0)
        self.url = f"http://{LOOPBACK}:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        await close_server(self._server)
        for link in self._links:
            link.cancel()

    async def _link(self, near_reader, near_writer):
        self._links.add(asyncio.current_task())
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(near_writer):
            far_reader, far_writer = await asyncio.open_connection(LOOPBACK, self.engine.port.number)
            cuts, seen = [], bytearray()

            async def upload():
                with contextlib.suppress(OSError), contextlib.closing(far_writer):
                    while data := await near_reader.read(1 << 16):
                        if cut := _CUT.search(data):
                            cuts.append(int(cut[1]))
                        far_writer.write(data)

            self._links.add(asyncio.create_task(upload()))
            while data := await far_reader.read(1 << 16):
                start = len(seen)
                seen += data if cuts else b""
                if cuts and len(events := list(_TEXT_EVENT.finditer(seen))) > cuts[0]:
                    near_writer.write(seen[start : self._inside(events[cuts[0]])])
                    self.holding += 1
                    while self.engine.is_running:
                        await asyncio.sleep(0.05)
                    return
                near_writer.write(data)

    def _inside(self, event):
        if character := re.search(rb"[\xc2-\xf4]", event[0]):
            self.inside_characters += 1
            return event.start() + character.end()
        return event.start() + len(event[0]) // 2


class Sdks:
    """Asks for the same answer at temperature 0 in each API. The SDKs repeat nothing."""

    def __init__(self, url, max_tokens):
        import anthropic  # They take seconds to import.
        import openai

        self._http = httpx2.AsyncClient(trust_env=False, timeout=None)
        options = {"api_key": "unused", "max_retries": 0, "timeout": PATIENCE_S, "http_client": self._http}
        self._openai = openai.AsyncOpenAI(base_url=f"{url}/v1", **options)
        self._anthropic = anthropic.AsyncAnthropic(base_url=url, **options)
        self._max_tokens = max_tokens

    async def aclose(self):
        await self._http.aclose()

    async def ask(self, api, cut_after=None):
        headers = {} if cut_after is None else {"x-cut-after": str(cut_after)}
        common = {"model": MODEL, "extra_body": {"temperature": 0}, "extra_headers": headers}
        messages, limit = [{"role": "user", "content": TASK}], self._max_tokens
        if api == "messages":
            async with self._anthropic.messages.stream(
                messages=messages, max_tokens=limit, **common
            ) as stream:
                message = await stream.get_final_message()
            prompt_tokens = message.usage.input_tokens + (message.usage.cache_read_input_tokens or 0)
            return Said(message.content[0].text, prompt_tokens, message.usage.output_tokens)
        if api == "responses":
            stream = await self._openai.responses.create(
                input=TASK, max_output_tokens=limit, store=False, stream=True, **common
            )
            events = [event async for event in stream]
            text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
            response = events[-1].response
            assert response.output_text == text
            return Said(text, response.usage.input_tokens, response.usage.output_tokens)
        common |= {"max_tokens": limit, "stream": True, "stream_options": {"include_usage": True}}
        if api == "chat":
            chunks = [
                chunk
                async for chunk in await self._openai.chat.completions.create(messages=messages, **common)
            ]
            text = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
        else:
            chunks = [chunk async for chunk in await self._openai.completions.create(prompt=CODE, **common)]
            text = "".join(choice.text for chunk in chunks for choice in chunk.choices)
        assert len({chunk.id for chunk in chunks}) == 1
        return Said(text, chunks[-1].usage.prompt_tokens, chunks[-1].usage.completion_tokens)


class Cut(NamedTuple):
    api: str
    after_events: int
    uncut: Said
    resumed: Said


async def cut_and_resume(lab, victim, survivor, points, max_tokens):
    """Cuts a stream at each point, with one SIGKILL. Also counts the cuts that split a character."""
    async with Cutter(victim) as cutter:
        broker, frontend = await lab.serve(cutter.url, survivor.url, "--capacity", len(points))
        for replica in (cutter, survivor):
            await eventually(lambda each=replica: broker.state_of(each), equals="UP", timeout=PATIENCE_S)
        async with contextlib.aclosing(Sdks(frontend.url, max_tokens)) as sdks:
            await broker.call("SetReplica", url=cutter.url, drained=True)
            uncut = dict(zip(APIS, await asyncio.gather(*map(sdks.ask, APIS)), strict=True))
            await broker.call("SetReplica", url=cutter.url, drained=False)
            await broker.call("SetReplica", url=survivor.url, drained=True)
            asking = [asyncio.create_task(sdks.ask(*point)) for point in points]
            await eventually(
                lambda: cutter.holding == len(points) or any(t.done() for t in asking), timeout=PATIENCE_S
            )
            await broker.call("SetReplica", url=survivor.url, drained=False)
            victim.signal(signal.SIGKILL)
            resumed = await asyncio.gather(*asking)
    assert cutter.holding == len(points)
    cuts = [Cut(*point, uncut[point[0]], said) for point, said in zip(points, resumed, strict=True)]
    return cuts, cutter.inside_characters
