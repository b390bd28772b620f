"""Batches as a user of OpenAI's SDK makes them."""

import json

import openai

from testbed.prompts import CHAT, chat
from testbed.waiting import eventually

ENDED = ("completed", "failed", "expired", "cancelled")
PATIENCE_S = 60


def line(custom_id, body=None, url=CHAT):
    return {"custom_id": str(custom_id), "method": "POST", "url": url, "body": body or chat()}


def jsonl(lines):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in lines).encode()


class Batches(openai.AsyncOpenAI):
    """The SDK's client, with the steps that tests share. It does not retry, which would hide a failure."""

    def __init__(self, frontend, key="unused"):
        super().__init__(base_url=f"{frontend.url}/v1", api_key=key, max_retries=0)

    async def upload(self, content, **options):
        content = jsonl(content) if isinstance(content, list) else content
        return await self.files.create(file=("input.jsonl", content), purpose="batch", **options)

    async def submit(self, content, endpoint=CHAT, completion_window="24h", **options):
        file = await self.upload(content)
        return await self.batches.create(
            input_file_id=file.id, endpoint=endpoint, completion_window=completion_window, **options
        )

    async def until(self, batch, condition, timeout=PATIENCE_S):
        async def reached():
            now = await self.batches.retrieve(batch.id)
            return condition(now) and now

        return await eventually(reached, timeout=timeout)

    async def until_completed(self, batch, count):
        return await self.until(batch, lambda now: now.request_counts.completed >= count)

    async def ended(self, batch, timeout=PATIENCE_S):
        return await self.until(batch, lambda now: now.status in ENDED, timeout)

    async def results(self, file_id):
        """Gives a file's lines by their `custom_id`, which none may repeat."""
        content = (await self.files.content(file_id)).content if file_id else b""
        lines = [json.loads(each) for each in content.splitlines()]
        by_id = {each["custom_id"]: each for each in lines}
        assert len(by_id) == len(lines)
        return by_id

    async def assert_all_served(self, batch, count):
        batch = await self.ended(batch)
        assert (batch.status, await self.results(batch.error_file_id)) == ("completed", {})
        assert batch.request_counts.to_dict() == {"total": count, "completed": count, "failed": 0}
        results = await self.results(batch.output_file_id)
        assert sorted(map(int, results)) == list(range(count))
        return results
