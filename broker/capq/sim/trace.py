"""Workloads from traces: JSON lines, plain or gzipped. docs/placement.md describes the two kinds of row."""

from __future__ import annotations

import codecs
import gzip
import itertools
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec

from capq.sim.workload import BLOCK_TOKENS, Turn, Workload, chain

# Recorded sessions have lunch breaks and a few huge answers, which would leave the fleet idle.
MAX_THINK_S = 30.0
MAX_ANSWER_TOKENS = 4000
RAMP_S = 60.0

_GZIP_MAGIC = b"\x1f\x8b"
_Tokens = Annotated[int, msgspec.Meta(ge=0, le=100_000_000)]
_Time = Annotated[float, msgspec.Meta(ge=0, le=1e13)]


class TraceError(Exception):
    """The trace cannot be read. The message says where and why."""


class RequestRow(msgspec.Struct):
    """A row of a Mooncake trace."""

    timestamp: _Time  # in milliseconds
    input_length: _Tokens
    output_length: _Tokens
    hash_ids: list[int]


class SessionTurn(msgspec.Struct):
    think_s: _Time
    input_length: _Tokens
    output_length: _Tokens
    keep: _Tokens
    add: list[int]


class Session(msgspec.Struct):
    """A row that is a whole conversation."""

    turns: Annotated[list[SessionTurn], msgspec.Meta(min_length=1)]


def read_trace(path: Path) -> tuple[list[RequestRow], list[Session]]:
    """Reads a trace's requests or its sessions. The first row decides which, so one list is empty."""
    requests: list[RequestRow] = []
    sessions: list[Session] = []
    for number, line in _lines(path):
        try:
            if sessions or (not requests and b'"turns"' in line):
                sessions.append(msgspec.json.decode(line, type=Session))
            else:
                requests.append(msgspec.json.decode(line, type=RequestRow))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise TraceError(f"{path}, line {number}: {error}") from None
    if not (requests or sessions):
        raise TraceError(f"{path} has no requests")
    return sorted(requests, key=lambda row: row.timestamp), sessions


def open_loop(requests: list[RequestRow], rate: float = 1.0) -> Workload:
    """Makes each request a user of its own. They arrive `rate` times as fast as they were recorded."""
    workload = []
    for row in requests:
        delay_s = (row.timestamp - requests[0].timestamp) / 1000 / rate
        workload.append([_turn(delay_s, chain(row.hash_ids), row.input_length, row.output_length)])
    return workload


def closed_loop(sessions: list[Session], users: int, turns_each: int) -> Workload:
    """Makes users who each work through recorded sessions until they have sent `turns_each` turns."""
    return [list(itertools.islice(_turns_of(user, users, sessions), turns_each)) for user in range(users)]


def _turns_of(user: int, users: int, sessions: list[Session]) -> Iterator[Turn]:
    first_delay_s: float | None = user * RAMP_S / users
    for index in itertools.count(user, users):
        blocks: list[int] = []
        for row in sessions[index % len(sessions)].turns:
            blocks = blocks[: row.keep]
            blocks += chain(row.add, blocks[-1] if blocks else index)
            delay_s = min(row.think_s, MAX_THINK_S) if first_delay_s is None else first_delay_s
            first_delay_s = None
            output = min(row.output_length, MAX_ANSWER_TOKENS)
            yield _turn(delay_s, blocks, row.input_length, output, index + 1)


def _turn(delay_s: float, blocks: list[int], prompt: int, output: int, session: int = 0) -> Turn:
    return Turn(delay_s, blocks[: prompt // BLOCK_TOKENS], max(1, prompt), max(1, output), session)


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    try:
        with path.open("rb") as file:
            lines = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
            for number, line in enumerate(lines, 1):
                if text := line.removeprefix(codecs.BOM_UTF8).strip():
                    yield number, text
    except (OSError, EOFError, zlib.error) as error:
        raise TraceError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
