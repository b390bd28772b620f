"""Starts `capq forwarder` with llm-engine's file, in front of a mock service."""

import json
from pathlib import Path

from testbed.lab import Frontend, Stack
from testbed.replica import Fleet

SAMPLE = Path(__file__).with_name("forwarder.yaml")
LOOPBACK = ("--host", "127.0.0.1")


async def start_forwarder(lab, settings=None, *, service=None, flags=LOOPBACK, ready=True):
    """Starts the forwarder. `settings` become `--set` flags, so the file stays as llm-engine has it."""
    service = service or await lab.replica()
    reach = {"user_hostname": "127.0.0.1", "user_port": service.port, "healthcheck_route": "/health"}
    base = {f"forwarder.{name}.{key}": value for name in ("sync", "stream") for key, value in reach.items()}
    process = lab.spawn(
        "forwarder", "--config", SAMPLE, "--port", 0, *flags, settings=base | (settings or {})
    )
    broker = await lab.broker_in(process)
    stack = Stack(lab, broker, [Frontend(process, await process.announced("Frontend"))], Fleet([service]))
    if ready:
        await stack.client().until_status("/readyz", 200)
    return stack


async def predict(client, args=None, **fields):
    return await client.post({"args": args or {"x": 1}, **fields}, path="/predict")


async def open_stream(stack, client):
    """Starts a stream at a held service, up to its first event. Returns both its ends."""
    answer = await client.send({"args": {}}, path="/stream")
    call = await stack.replica.next_call()
    call.begin()
    call.write(b"data: 1\n\n")
    await answer.until_body_has(b'{"result":1}')
    return answer, call


def streaming(*chunks):
    def script(call):
        call.begin()
        for chunk in chunks:
            call.write(chunk)
        call.end()

    return script


def events_of(answer):
    return [json.loads(line[6:]) for line in answer.text.splitlines() if line.startswith("data: ")]
