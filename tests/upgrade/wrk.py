"""Load from wrk, which counts every refused connection, lost request and error status."""

import asyncio
import re
import signal
import subprocess

from testbed.outside.programs import require
from testbed.waiting import eventually


class Wrk:
    """Two runs of wrk inside `with`: one keeps its connections, and one connects for each request."""

    def __init__(self, stack):
        self._url = f"{stack.frontend.url}/work"
        self._fleet = stack.fleet
        self._fleet.follow(_answer_work_soon)

    def __enter__(self):
        command = [require("wrk"), "-t1", "-c6", "-d10m", "--timeout", "30s", self._url]
        self._runs = [
            subprocess.Popen(command + headers, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
            for headers in ([], ["-H", "Connection: close"])
        ]
        return self

    def __exit__(self, *_):
        for run in self._runs:
            run.send_signal(signal.SIGINT)
        self._reports = [run.communicate()[0] for run in self._runs]

    async def until_served(self, count=50):
        """Waits for that many more requests to arrive."""
        total = len(self._fleet.arrivals) + count
        await eventually(lambda: len(self._fleet.arrivals) >= total)

    @property
    def failures(self):
        assert all(re.search(r"[1-9]\d* requests in", report) for report in self._reports), self._reports
        return re.findall(r"Socket errors.*|Non-2xx.*", "".join(self._reports))


async def _answer_work_soon(call):
    """Leaves other requests to the test."""
    if call.path == "/work":
        await asyncio.sleep(0.02)
        call.answer()
