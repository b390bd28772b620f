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


class HelperFailed(Exception):
    """The helper process gave no answer. The message is fit for the batch's owner."""


class Helpers:
    """Runs one process at a time."""

    def __init__(self, store: BatchStore) -> None:
        self._place = store.place
        self._turn = asyncio.Lock()

    async def run(
        self, step: Callable[Concatenate[BatchStore, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Calls `step` with the store and the arguments. Raises BatchStoreError and HelperFailed."""
        async with self._turn:
            output = await _ask(pickle.dumps((step, self._place, args, kwargs)))
        if isinstance(answer := pickle.loads(output), BatchStoreError):
            raise answer
        return cast(T, answer)


async def _ask(question: bytes) -> bytes:
    command, pipe = [sys.executable, "-P", "-m", __name__], asyncio.subprocess.PIPE
    try:  # In a session of its own, it does not get the terminal's Ctrl-C.
        process = await asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, start_new_session=True
        )
    except OSError as error:
        raise HelperFailed(f"the frontend's helper process could not start: {error.strerror}") from None
    try:
        output, _ = await process.communicate(question)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    if status := process.returncode:
        ending = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        raise HelperFailed(f"the frontend's helper process {ending}")
    return output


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
