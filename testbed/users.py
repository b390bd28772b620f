"""Users of OpenAI's SDK, each of whom asks again as soon as an answer has ended."""

import asyncio
import itertools
import random
import time
from dataclasses import dataclass, field

import httpx2

from testbed.engines import MODEL
from testbed.waiting import eventually

PATIENCE_S = 240  # A real engine on a busy machine is slow.


@dataclass
class Chat:
    streams: bool
    heard_at: float = field(default_factory=time.monotonic)
    longest_silence_s: float = 0.0
    replica: str = ""
    text: str = ""
    error: Exception | str | None = None
    has_ended: bool = False

    def heard(self):
        now = time.monotonic()
        self.longest_silence_s, self.heard_at = max(self.longest_silence_s, now - self.heard_at), now


class Users:
    """Every other user streams. The SDK repeats nothing, so each failure shows."""

    def __init__(self, url, count, tokens=(3, 8), model=MODEL):
        import openai  # It takes seconds to import.

        http = httpx2.AsyncClient(trust_env=False, timeout=None)
        self._sdk = openai.AsyncOpenAI(
            base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=None, http_client=http
        )
        self._count, self._tokens, self._model = count, tokens, model
        self._numbers = itertools.count()
        self.chats = []

    async def __aenter__(self):
        self._tasks = [asyncio.create_task(self._keep_asking(n % 2 == 0)) for n in range(self._count)]
        return self

    async def __aexit__(self, *_):
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._sdk.close()

    @property
    def failed(self):
        return [chat for chat in self.chats if chat.error]

    async def until_open_ones_end(self):
        chats = list(self.chats)
        await eventually(lambda: [c for c in chats if not c.has_ended], equals=[], timeout=PATIENCE_S)

    async def until_served_by(self, engine):
        """Waits until the engine has answered a chat that is yet to be asked."""
        start = len(self.chats)
        await eventually(
            lambda: any(c.replica == engine.url and c.has_ended and not c.error for c in self.chats[start:]),
            timeout=PATIENCE_S,
        )

    async def ask(self, *, streams, headers=None):
        chat, number = Chat(streams), next(self._numbers)
        self.chats.append(chat)
        try:
            await self._ask(chat, number, headers)
        except Exception as error:
            chat.error = error
        chat.heard()
        chat.has_ended = True
        return chat

    async def _keep_asking(self, streams):
        while True:
            if (await self.ask(streams=streams)).error:
                await asyncio.sleep(0.1)

    async def _ask(self, chat, number, headers):
        response = await self._sdk.chat.completions.with_raw_response.create(
            model=self._model,
            messages=[{"role": "user", "content": f"{number}. Tell me a long story."}],
            max_tokens=random.Random(number).randint(*self._tokens),
            stream=chat.streams,
            extra_body={"ignore_eos": True},
            extra_headers=headers,
        )
        chat.replica, finish_reason = response.headers["x-capq-replica"], None
        if chat.streams:
            async for chunk in response.parse():
                chat.heard()
                for choice in chunk.choices:
                    chat.text += choice.delta.content or ""
                    finish_reason = choice.finish_reason or finish_reason
        else:
            finish_reason = response.parse().choices[0].finish_reason
        if finish_reason not in ("stop", "length"):
            chat.error = f"its finish reason is {finish_reason}"
