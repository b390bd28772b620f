"""A file that capq appends to has only whole lines, also after its disk was full."""

import json

import psutil
import pytest

from testbed.waiting import eventually

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.skipif(not psutil.LINUX, reason="it sets another process's limit"),
]

EARLIER = "{}\n" * 100_000  # This is more than capq's own log, to which the limit on sizes applies too.


def lines_after_earlier(file):
    return file.read_text().removeprefix(EARLIER).splitlines()


async def test_the_access_log_and_a_trace_keep_no_half_line(lab):
    log, trace = lab.directory / "access.jsonl", lab.directory / "trace.jsonl"
    for file in (log, trace):
        file.write_text(EARLIER)
    stack = await lab.stack(settings={"frontend.access_log": log, "broker.record_trace": trace})
    process = psutil.Process(stack.frontend.process.pid)
    unlimited = process.rlimit(psutil.RLIMIT_FSIZE)

    process.rlimit(psutil.RLIMIT_FSIZE, (len(EARLIER) + 20, unlimited[1]))
    await stack.client().post()
    await stack.frontend.process.until_logged("are being lost")
    await stack.frontend.process.until_logged("Stopped recording")
    process.rlimit(psutil.RLIMIT_FSIZE, unlimited)
    await stack.client().post(headers={"x-request-id": "later"})

    await eventually(lambda: "later" in log.read_text())
    assert [json.loads(line)["request_id"] for line in lines_after_earlier(log)] == ["later"]
    assert lines_after_earlier(trace) == []


async def test_a_half_line_that_a_crash_left_spoils_no_other(lab):
    log = lab.directory / "access.jsonl"
    log.write_text('{"time":')
    stack = await lab.stack(settings={"frontend.access_log": log})

    await stack.client().post()

    await eventually(lambda: "request_id" in log.read_text())
    assert json.loads(log.read_text().splitlines()[1])["status"] == 200
