"""Reads large request bodies in a helper process, which starts with the first of them.

Parsing 20 MB on the event loop would hold all other streams for a third of a second, and a thread would hold
the GIL for as long.
"""

from __future__ import annotations

import asyncio
import logging
import pickle
import subprocess
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from weakref import WeakValueDictionary

from capq.admission.bodies import LARGE_BODY_BYTES
from capq.apis.errors import HttpError
from capq.apis.inflating import NOT_COMPRESSED, inflate
from capq.apis.outline import Opaque
from capq.apis.parsing import LONG_BODY_BYTES, BodyQuery, BodySummary, summarize, summarize_long

log = logging.getLogger(__name__)


class LargeBodies:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)  # Only this thread uses the helper, so questions never overlap.
        self._helper: subprocess.Popen[bytes] | None = None
        self._turns: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()  # By the tenant's salt.

    async def summarize(self, chunks: list[bytes], query: BodyQuery) -> BodySummary:
        """Does what `parsing.summarize` does. Tenants take turns, since each has one body in line at most."""
        try:
            async with self._turns.setdefault(query.salt, asyncio.Lock()):
                answer = await asyncio.wrap_future(self._thread.submit(self._read, chunks, query))
        except (EOFError, pickle.UnpicklingError):  # What has killed the helper would kill the worker too.
            log.warning("The helper for large bodies died while it read one")
            cause = "the process that read the body died, most likely from too little memory"
            raise HttpError(503, "body_unread", cause) from None
        except Opaque:
            return BodySummary(sum(map(len, chunks)), is_opaque=True)
        if isinstance(answer, HttpError):
            raise answer
        return answer

    def close(self) -> None:
        if self._helper:
            self._helper.kill()
        self._thread.shutdown(cancel_futures=True)
        self._dismiss()

    def _read(self, chunks: list[bytes], query: BodyQuery) -> BodySummary | HttpError:
        """Has the helper read a body, whole or by its outline. It blocks.

        A compressed body is inflated twice, since that is cheaper than to keep it. zlib frees the GIL.
        """

        def plain() -> Iterator[bytes]:
            return iter(chunks) if query.encoding in NOT_COMPRESSED else inflate(chunks)

        def ask(by_outline: bool) -> BodySummary | HttpError:
            try:
                return self._ask(plain(), query, by_outline)
            except OSError:
                log.warning("The helper for large bodies failed, so this worker reads one itself")
                return _answer(plain(), query, by_outline)

        if (size := sum(map(len, plain()))) >= LONG_BODY_BYTES:
            return ask(by_outline=True)
        if query.edit is not None and size >= LARGE_BODY_BYTES:  # An edit needs no prompt, and so no copy.
            answer = ask(by_outline=True)
            if isinstance(answer, HttpError) or not answer.is_opaque:
                return answer
        return ask(by_outline=False)

    def _ask(self, chunks: Iterable[bytes], query: BodyQuery, by_outline: bool) -> BodySummary | HttpError:
        if self._helper is None:
            # In a session of its own, Ctrl-C does not reach it. It ends with its input.
            command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
            self._helper = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
        assert self._helper.stdin and self._helper.stdout
        try:
            pickle.dump((query, by_outline), self._helper.stdin)
            for chunk in chunks:
                pickle.dump(chunk, self._helper.stdin)
            pickle.dump(None, self._helper.stdin)
            self._helper.stdin.flush()
            answer: BodySummary | HttpError = pickle.load(self._helper.stdout)
        except BaseException:
            self._dismiss()
            raise
        return answer

    def _dismiss(self) -> None:
        helper, self._helper = self._helper, None
        if helper:
            with suppress(OSError), helper:
                helper.kill()


def _answer(chunks: Iterator[bytes], query: BodyQuery, by_outline: bool) -> BodySummary | HttpError:
    try:
        return summarize_long(chunks, query) if by_outline else summarize(b"".join(chunks), query)
    except HttpError as error:
        return error
    finally:
        for _ in chunks:  # The next question comes after them.
            pass


if __name__ == "__main__":
    receive = partial(pickle.load, sys.stdin.buffer)
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):  # The worker has gone.
        while question := receive():
            pickle.dump(_answer(iter(receive, None), *question), sys.stdout.buffer)
            sys.stdout.buffer.flush()
