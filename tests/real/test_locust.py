"""benchmarks/locustfile.py, run headless by locust itself."""

import asyncio
import json
import signal
import subprocess

import pytest

from testbed.canned import chat_event
from testbed.outside.programs import require
from testbed.waiting import eventually
from tests.real.commands import ROOT

pytestmark = pytest.mark.anyio

USERS, TURNS, CAPACITY = 6, 3, 2


async def run_locust(stack, *, requests):
    """Runs until the replicas have seen that many requests. Returns the exit code, and the rows by name."""
    locust = await asyncio.create_subprocess_exec(
        *(require("locust"), "-f", ROOT / "benchmarks" / "locustfile.py", "--host", stack.frontend.url),
        *("--headless", "--json", "--run-time=90s", "--stop-timeout=30", "--think-time=0.05"),
        *(f"--users={USERS}", f"--spawn-rate={USERS}", f"--turns={TURNS}"),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
    )
    try:
        await eventually(lambda: len(stack.fleet.arrivals) >= requests, timeout=60)
    finally:
        locust.send_signal(signal.SIGTERM)
        report, _ = await locust.communicate()
    return locust.returncode, {row["name"]: row for row in json.loads(report)}


def total(rows, kind, column):
    return sum(row[column] for name, row in rows.items() if name.startswith(kind))


async def test_users_hold_streamed_conversations_and_report_the_first_token(lab):
    stack = await lab.stack(2, capacity=CAPACITY)

    exit_code, rows = await run_locust(stack, requests=60)

    calls = stack.fleet.arrivals
    assert exit_code == 0
    assert total(rows, "first token", "num_requests") == len(calls)
    assert total(rows, "whole answer", "num_requests") == len(calls)
    assert all(call.json["stream"] for call in calls)
    turns = [len(call.json["messages"]) // 2 for call in calls]
    assert set(turns) == set(range(1, TURNS + 1))
    assert rows["first token, first turn"]["num_requests"] == turns.count(1)
    assert max(stack.fleet.peaks) <= CAPACITY


async def test_a_stream_that_ends_early_counts_as_a_failure(lab):
    def end_early(call):
        call.begin()
        call.write(chat_event("One"))
        call.end()

    stack = await lab.stack(capacity=CAPACITY)
    stack.replica.script = end_early

    exit_code, rows = await run_locust(stack, requests=3)

    assert exit_code == 1
    assert total(rows, "whole answer", "num_failures") == total(rows, "whole answer", "num_requests") >= 3
