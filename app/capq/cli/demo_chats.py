"""The demo's traffic: people who paste a document and then ask about it, turn by turn."""

from __future__ import annotations

import json
import math
import random
import secrets
from dataclasses import dataclass
from time import monotonic

import aiohttp
import anyio

from capq.sim.mock_replica import MODEL

TURNS = 6
WAVE_PERIOD_S = 50.0
MIN_ACTIVE_SHARE = 0.35


@dataclass(frozen=True)
class ChatTurn:
    chat: int
    number: int
    request_id: str
    replica: str
    queue_s: float
    first_token_s: float
    prompt_tokens: int
    cached_tokens: int


class Chats:
    def __init__(self, url: str) -> None:
        self.turns: list[ChatTurn] = []  # finished since the reader last cleared it
        self._url = f"{url}/v1/chat/completions"
        self._chats = 0
        self._started_at = monotonic()

    async def run(self, people: int) -> None:
        async with aiohttp.ClientSession() as http, anyio.create_task_group() as tasks:
            for person in range(people):
                tasks.start_soon(self._person, http, person / people)
                await anyio.sleep(0.1)

    def _active_share(self) -> float:
        """Returns the share of people who are chatting. It comes in waves, so that the charts move."""
        wave = (1 + math.cos(math.tau * (monotonic() - self._started_at) / WAVE_PERIOD_S)) / 2
        return MIN_ACTIVE_SHARE + (1 - MIN_ACTIVE_SHARE) * wave

    async def _person(self, http: aiohttp.ClientSession, threshold: float) -> None:
        while True:
            while self._active_share() < threshold:
                await anyio.sleep(random.uniform(0.5, 1.5))
            self._chats += 1
            chat, document = self._chats, secrets.token_hex(random.randint(1000, 2500))
            messages = [{"role": "user", "content": f"{document}\nWhat does this say?"}]
            for number in range(1, random.randint(TURNS // 2, TURNS + 2)):
                try:
                    reply = await self._ask(http, chat, number, messages)
                except aiohttp.ClientError:  # The user may have drained, removed or killed a replica.
                    await anyio.sleep(1)
                    break
                messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "Go on."}]
                await anyio.sleep(random.uniform(0.1, 0.8))

    async def _ask(
        self, http: aiohttp.ClientSession, chat: int, number: int, messages: list[dict[str, str]]
    ) -> str:
        body = {"model": MODEL, "messages": messages, "stream": True, "max_tokens": random.randint(15, 45)}
        sent_at, first_token_s, events = monotonic(), 0.0, []
        async with http.post(self._url, json=body, raise_for_status=True) as answer:
            async for line in answer.content:
                if line.startswith(b"data: {"):
                    first_token_s = first_token_s or monotonic() - sent_at
                    events.append(json.loads(line.removeprefix(b"data: ")))
        if not events or "usage" not in events[-1]:
            raise aiohttp.ClientPayloadError("its replica was killed")
        usage, headers = events[-1]["usage"], answer.headers
        self.turns.append(
            ChatTurn(
                chat,
                number,
                headers["x-request-id"],
                headers["x-capq-replica"],
                int(headers["x-capq-queue-ms"]) / 1000,
                first_token_s,
                usage["prompt_tokens"],
                usage["prompt_tokens_details"]["cached_tokens"],
            )
        )
        return "".join(event["choices"][0]["delta"].get("content", "") for event in events)
