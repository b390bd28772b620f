"""Runs a step that reads a whole batch in a process of its own.

A thread would take the GIL from the event loop for seconds, and its memory would stay with the worker.
"""

from __future__ import annotations

import asyncio
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Concatenate, ParamSpec, TypeVar, cast

from capq.batches.store import BatchStore, BatchStoreError

P = ParamSpec("P")
T = TypeVar("T")

NICENESS = 5


class Helpers:
    """Runs one process at a time."""

    def __init__(self, store: BatchStore) -> None:
        self._place = store.place
        self._turn = asyncio.Lock()

    async def run(
        self, step: Callable[Concatenate[BatchStore, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Raises BatchStoreError."""
        command, pipe = [sys.executable, "-P", "-m", __name__], asyncio.subprocess.PIPE
        async with self._turn:
            # In a session of its own, it does not get the terminal's Ctrl-C.
            process = await asyncio.create_subprocess_exec(
                *command, stdin=pipe, stdout=pipe, start_new_session=True
            )
            try:
                output, _ = await process.communicate(pickle.dumps((step, self._place, args, kwargs)))
            finally:
                with suppress(ProcessLookupError):
                    process.kill()
        if process.returncode:
            raise BatchStoreError(f"the helper process ended with status {process.returncode}")
        if isinstance(answer := pickle.loads(output), BatchStoreError):
            raise answer
        return cast(T, answer)


def _main() -> None:
    os.nice(NICENESS)
    with suppress(EOFError, BrokenPipeError):  # Its worker has died.
        step, place, args, kwargs = pickle.load(sys.stdin.buffer)
        try:
            answer = step(BatchStore(place), *args, **kwargs)
        except BatchStoreError as error:
            answer = error
        with open(sys.stdout.fileno(), "wb", closefd=False) as output:
            pickle.dump(answer, output)


if __name__ == "__main__":
    _main()
