"""Routes requests with large bodies in a helper process, which starts with the first of them.

Parsing 20 MB held all other streams for a third of a second or more, and a thread would hold the GIL.
"""

from __future__ import annotations

import asyncio
import logging
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from capq.client.routes import RouteTable
from capq.frontend import routing
from capq.frontend.endpoints import Endpoint
from capq.frontend.errors import HttpError
from capq.frontend.http import Request
from capq.frontend.routing import Routed
from capq.protocol.messages import TenantInfo

LARGE_BYTES = 2 << 20

log = logging.getLogger(__name__)
_Answer = Routed | tuple[int, str, str] | None  # a tuple holds an HttpError's arguments


class LargeBodies:
    def __init__(self, routes: RouteTable) -> None:
        self._routes = routes
        self._thread = ThreadPoolExecutor(1)  # only it uses the helper, so questions never overlap
        self._helper: subprocess.Popen[bytes] | None = None

    async def route(
        self, request: Request, endpoint: Endpoint, chunks: list[bytes], tenant: TenantInfo
    ) -> Routed | None:
        """As `routing.route`."""
        question = pickle.dumps((self._routes, request, endpoint, tenant))
        try:
            answer = await asyncio.wrap_future(self._thread.submit(self._ask, question, chunks))
        except (OSError, EOFError, pickle.UnpicklingError):
            log.warning("The helper for large bodies failed, so this worker reads one itself")
            return routing.route(self._routes, request, endpoint, b"".join(chunks), tenant)
        if isinstance(answer, tuple):
            raise HttpError(*answer)
        return answer

    def close(self) -> None:
        if self._helper:
            self._helper.kill()
        self._thread.shutdown(cancel_futures=True)
        self._dismiss()

    def _ask(self, question: bytes, chunks: list[bytes]) -> _Answer:
        if self._helper is None:
            # In a session of its own, Ctrl-C does not reach it. It ends with its input.
            command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
            self._helper = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
        assert self._helper.stdin and self._helper.stdout
        try:
            pickle.dump((question, chunks), self._helper.stdin)
            self._helper.stdin.flush()
            answer: _Answer = pickle.load(self._helper.stdout)
        except BaseException:
            self._dismiss()
            raise
        return answer

    def _dismiss(self) -> None:
        helper, self._helper = self._helper, None
        if helper:
            with suppress(OSError), helper:
                helper.kill()


def _answer(question: bytes, chunks: list[bytes]) -> _Answer:
    routes, request, endpoint, tenant = pickle.loads(question)
    try:
        return routing.route(routes, request, endpoint, b"".join(chunks), tenant)
    except HttpError as error:
        return error.status, error.code, str(error)


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):  # the worker has gone
        while True:
            pickle.dump(_answer(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
            sys.stdout.buffer.flush()
