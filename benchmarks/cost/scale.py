"""One worker with 10,000 open streams, with long prompts, and with 20 MB bodies beside other streams.

    python -m benchmarks.cost.scale [ROUTER...]

A stream takes two descriptors in the router. Where their limit is too low, some share HTTP/2 connections.
"""

import asyncio
import base64
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from itertools import pairwise

import uvloop

from benchmarks.cost.rig import chats, instant_replicas, rig
from benchmarks.size import IS_SMALL, sized
from testbed.client import Client
from testbed.outside.programs import require

STREAMS, AT_ONCE, SPARE_DESCRIPTORS = sized(10_000, 10), sized(250, 10), 200
CLIENTS_PART = 0.4  # capq refuses clients before they take half of its descriptors.
LARGE_BYTES = sized(20 << 20, 20 << 10)


def chat(content, **fields):
    return {"model": "m", **fields, "messages": [{"role": "user", "content": content}]}


async def bytes_per_stream(router, descriptors):
    """Returns that, and how many of the streams had a connection of their own."""
    connections = min(descriptors * CLIENTS_PART, descriptors - SPARE_DESCRIPTORS - STREAMS)
    over_http1 = min(STREAMS, int(connections) // AT_ONCE * AT_ONCE)
    http1, http2, answers = Client(router.url), Client(router.url, "h2"), []
    before = router.memory()
    while len(answers) < STREAMS:
        client, over = (http1, None) if len(answers) < over_http1 else (http2, await http2.connect())
        for number in range(len(answers), len(answers) + AT_ONCE):
            body = chat(f"chat {number} " + "lorem ipsum " * 340, stream=True, slow=True)
            answers.append(await client.send(json.dumps(body, separators=(",", ":")).encode(), over=over))
        for answer in answers[-AT_ONCE:]:
            await answer.until_body_has(b"data:")
    await asyncio.sleep(sized(30, 0))  # for the buffers that follow each answer to fill
    grown = router.memory() - before
    assert all(answer.status == 200 and not (answer.finished or answer.cut) for answer in answers)
    await http1.close()
    await http2.close()
    return grown / STREAMS, over_http1


async def longest_gap_s(router, large_body):
    """Between the events of a stream that has one every 20 ms, while another process uploads."""
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(large_body, file)
        file.flush()
        client, url = Client(router.url), f"{router.url}/v1/chat/completions"
        answer = await client.send(json.dumps(chat("Hi", stream=True), separators=(",", ":")).encode())
        await answer.until_body_has(b"data:")
        upload = [
            require("curl"),
            "-sf",
            "-H",
            "content-type: application/json",
            "--data-binary",
            f"@{file.name}",
            url,
        ]
        with subprocess.Popen(upload, stdout=subprocess.DEVNULL) as curl:
            times, size = [], 0
            while not (answer.finished or answer.cut):
                await asyncio.sleep(0.001)
                if len(answer.body) > size:
                    size = len(answer.body)
                    times.append(time.monotonic())
        await client.close()
    return None if curl.returncode else max(later - earlier for earlier, later in pairwise(times))


def measure(name, replicas, descriptors):
    with rig(name, replicas, capacity=STREAMS) as router:
        if not IS_SMALL:
            router.wrk(chats(340, 25), 8, 1)
        short_us, long_us = (router.wrk(chats(340, messages), 8, 4)[0] for messages in (25, 250))
        print(f"{name}: 100 KB cost {short_us:.0f} µs, 1 MB {long_us:.0f} µs: {long_us / short_us:.1f} times")
        image = base64.b64encode(os.urandom(LARGE_BYTES * 3 // 4)).decode()
        bodies = {
            "a small body": chat("Hi"),
            "20 MB of text": chat("lorem ipsum\n" * (LARGE_BYTES // 13)),
            "a 20 MB image": chat([{"type": "image_url", "image_url": {"url": image}}]),
            "20 MB of messages": {
                "model": "m",
                "messages": chat("lorem ipsum " * 6)["messages"] * (LARGE_BYTES // 105),
            },
        }
        for kind, body in bodies.items():
            gap_s = uvloop.run(longest_gap_s(router, body))
            print(
                f"{name}: beside {kind}, a stream's longest gap is",
                f"{gap_s * 1000:.0f} ms" if gap_s else "unknown",
            )
    if name.startswith("capq"):
        with rig(name, replicas, capacity=STREAMS) as router:
            each, over_http1 = uvloop.run(bytes_per_stream(router, descriptors))
            print(f"{name}: {STREAMS:,} streams ({over_http1:,} over HTTP/1.1): {each / 1000:.1f} KB each")


def main():
    descriptors = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 30_000)
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
    with instant_replicas() as replicas:
        for name in sys.argv[1:] or ["capq"]:
            measure(name, replicas, descriptors)


if __name__ == "__main__":
    main()
