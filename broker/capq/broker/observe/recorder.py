"""Records a trace for `capq simulate`, in the Mooncake format: models, times, lengths and hashes only."""

from __future__ import annotations

import logging
import os
import secrets
import struct
import time
from bisect import bisect_left
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec
from anyio import CancelScope, to_thread
from xxhash import xxh3_64_intdigest

from capq.broker.core import FinishedLease
from capq.net.lines import end_torn_line
from capq.net.spool import Spool
from capq.protocol.acquires import BYTES_PER_TOKEN
from capq.protocol.messages import END_BYTES, HASH_BYTES, Acquire

BLOCK_BYTES = 512 * BYTES_PER_TOKEN
MAX_TRACE_BLOCKS = 20_000

log = logging.getLogger(__name__)


@asynccontextmanager
async def recording(path: Path) -> AsyncIterator[Callable[[FinishedLease], None]]:
    """Yields a function that appends a row for a request, if that had a prompt."""
    salt = secrets.randbits(63)  # It is never stored, so the ids cannot be checked against a guessed prompt.
    epoch = time.time() - time.monotonic()
    has_stopped = False

    def stop(cause: str) -> None:
        nonlocal has_stopped
        if not has_stopped:
            has_stopped = True
            log.error("Stopped recording to %s: %s", path, cause)

    spool = Spool(await to_thread.run_sync(_open_at_new_line, path), stop)

    def record(lease: FinishedLease) -> None:
        if has_stopped or not lease.acquire.block_ends:
            return
        size, ids = _blocks(lease.acquire, salt)
        row = {
            "timestamp": round((epoch + lease.arrived_at) * 1000),
            "input_length": max(1, size // BYTES_PER_TOKEN),
            "output_length": max(1, lease.release.output_tokens),
            "hash_ids": ids,
            "model": lease.model,
        }
        spool.write(msgspec.json.encode(row) + b"\n")

    try:
        yield record
    finally:
        with CancelScope(shield=True):
            await to_thread.run_sync(spool.close)


def _open_at_new_line(path: Path) -> int:
    """Ends a line that an earlier run left torn. Opened for reading too, a named pipe waits for no reader."""
    end_torn_line(path)
    return os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)


def _blocks(acquire: Acquire, salt: int) -> tuple[int, list[int]]:
    """Maps the prompt to the trace's even blocks. Each gets the id of the first hash that covers it."""
    ends = struct.unpack(f"<{len(acquire.block_ends) // END_BYTES}I", acquire.block_ends)
    ids = []
    for offset in range(BLOCK_BYTES, min(ends[-1], MAX_TRACE_BLOCKS * BLOCK_BYTES) + 1, BLOCK_BYTES):
        start = bisect_left(ends, offset) * HASH_BYTES
        ids.append(xxh3_64_intdigest(acquire.block_hashes[start : start + HASH_BYTES], salt + offset) >> 1)
    return ends[-1], ids
