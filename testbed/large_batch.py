"""Sends a large batch through a frontend beside a stream, and watches its memory and the stream's gaps."""

import asyncio
import contextlib
import dataclasses
import resource
import time

import psutil

from testbed.batches import Batches, jsonl, line
from testbed.prompts import CHAT, chat, prose

EVENT_GAP_S = 0.01
EVENT = b'data: {"choices": [{"index": 0, "delta": {"content": "a"}}]}\n\n'


@dataclasses.dataclass
class Seen:
    """Memory is in resident bytes."""

    size: int = 0
    memory_before: int = 0
    worker_peak: int = 0
    helper_peak: int = 0
    events: int = 0
    longest_gap_s: float = 0.0
    took_s: float = 0.0


async def run_large_batch(lab, lines, line_bytes, timeout, most_data=None):
    """With `most_data`, Linux refuses the frontend and its helper more bytes of data, stacks included."""
    stack = await lab.stack(capacity=64, settings={"frontend.batches.serve": "always"})
    if most_data:
        resource.prlimit(stack.frontend.process.pid, resource.RLIMIT_DATA, (most_data, most_data))
    path, prefixes = lab.directory / "large.jsonl", [prose(line_bytes - 200) for _ in range(20)]
    with path.open("wb") as file:
        file.writelines(jsonl([line(n, chat(f"{prefixes[n % 20]} {n}"))]) for n in range(lines))
    seen = Seen(size=path.stat().st_size)
    async with Batches(stack.frontend) as sdk:
        await sdk.files.list()  # This loads the code.
        stack.replica.hold()
        answer, call = await stack.open_stream(stack.client())
        stack.replica.script = lambda each: (each.answer(), stack.replica.arrivals.clear())
        seen.memory_before, started = stack.frontend.process.memory, time.monotonic()
        watching = asyncio.gather(
            _time_events(call, answer, seen), _watch_memory(stack.frontend.process, seen)
        )
        try:
            with path.open("rb") as file:
                uploaded = await sdk.files.create(file=file, purpose="batch")
            batch = await sdk.batches.create(
                input_file_id=uploaded.id, endpoint=CHAT, completion_window="24h"
            )
            await sdk.ended(batch, timeout)
            async with sdk.files.with_streaming_response.content(uploaded.id) as download:
                assert sum([len(each) async for each in download.iter_bytes()]) == seen.size
            assert not watching.done(), watching.result()
        finally:
            watching.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await watching
        seen.took_s = time.monotonic() - started
        call.answer()
        await sdk.assert_all_served(batch, lines)
    return seen


async def _time_events(call, answer, seen):
    while True:
        seen.events += 1
        sent_at, text = time.monotonic(), b'"<%d>"' % seen.events
        call.write(EVENT.replace(b'"a"', text))
        await answer.until_body_has(text)
        seen.longest_gap_s = max(seen.longest_gap_s, time.monotonic() - sent_at)
        await asyncio.sleep(EVENT_GAP_S)


async def _watch_memory(process, seen):
    worker = psutil.Process(process.pid)
    while True:
        seen.worker_peak = max(seen.worker_peak, process.memory)
        with contextlib.suppress(psutil.Error):
            # Until its exec, a child shows its parent's memory.
            helpers = [each for each in worker.children() if "capq.batches.helper" in each.cmdline()]
            seen.helper_peak = max([seen.helper_peak, *(each.memory_info().rss for each in helpers)])
        await asyncio.sleep(0.1)
