"""Workloads from traces: JSON lines, plain or gzipped. docs/simulate.md describes the kinds of row."""

from __future__ import annotations

import gzip
import io
import itertools
import json
import operator
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import msgspec

from capq.sim.weka import WekaSession
from capq.sim.workload import BLOCK_TOKENS, Turn, Workload, chain

# Recorded sessions have lunch breaks and a few huge answers, which would leave the fleet idle.
MAX_THINK_S = 30.0
MAX_ANSWER_TOKENS = 4000
RAMP_S = 60.0
PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}

_GZIP_MAGIC = b"\x1f\x8b"
_ROW_START = re.compile(r'(?=\{"timestamp")')
_FORMAT = (
    "a trace has one JSON object on each line, as in Mooncake's format: "
    '{"timestamp": 0, "input_length": 1300, "output_length": 200, "hash_ids": [0, 1]}'
    ", with the timestamp as a number of milliseconds"
)
_USUAL_BLOCK_TOKENS = (BLOCK_TOKENS, 256, 128, 64, 32, 16, 8, 4, 2, 1, 1024, 2048)
_MOST_ROWS = 0.9
_DATES_S = 1.4e9, 4e9  # From 2014 to 2096, in seconds since 1970.
_LIKELY_GAPS_MS, _FEW_ROWS = (1, 60_000), 20  # The mean time between two requests of a trace.
_Tokens = Annotated[int, msgspec.Meta(ge=0, le=100_000_000)]
_Time = Annotated[float, msgspec.Meta(ge=0, le=1e13)]
_Stamp = Annotated[float, msgspec.Meta(ge=0, le=1e20)]


class TraceError(Exception):
    """The trace cannot be read. The message says where and why."""


class RequestRow(msgspec.Struct):
    """A row of a Mooncake trace."""

    timestamp: _Stamp  # In milliseconds, unless `time_unit_of` finds another unit.
    input_length: _Tokens
    output_length: _Tokens
    hash_ids: list[int] = []  # Without them, the prompt shares nothing with another.
    model: str = ""


class SessionTurn(msgspec.Struct):
    think_s: _Time
    input_length: _Tokens
    output_length: _Tokens
    keep: _Tokens
    add: list[int]


class SessionRow(msgspec.Struct):
    """A row that is a whole conversation."""

    turns: Annotated[list[SessionTurn], msgspec.Meta(min_length=1)]


def read_trace(
    path: Path, on_torn_line: Callable[[int], object] = lambda _: None
) -> tuple[list[RequestRow], list[SessionRow]]:
    """Reads a trace's requests or its sessions. The first row decides which, so one list is empty.

    A row that was cut short, as by a full disk, is left out, and `on_torn_line` gets its line's number.
    A folder has one of WEKA's sessions in each of its JSON files.
    """
    if path.is_dir():
        return [], _read_folder(path)
    requests: list[RequestRow] = []
    sessions: list[SessionRow] = []
    for number, text in _rows(path, on_torn_line):
        try:  # Exports of tables write a count as 1300.0 or as "1300", so the types are not strict.
            if not requests and '"requests"' in text:
                sessions += _from_weka(text)
            elif sessions or (not requests and '"turns"' in text):
                sessions.append(msgspec.json.decode(text, type=SessionRow, strict=False))
            else:
                requests.append(msgspec.json.decode(text, type=RequestRow, strict=False))
        except (msgspec.DecodeError, RecursionError) as error:
            cause = error if text.startswith("{") else "this is not a JSON object"
            raise TraceError(f"{path}, line {number}: {cause}; {_FORMAT}") from None
    if not (requests or sessions):
        raise TraceError(f"{path} has no requests; {_FORMAT}")
    return sorted(requests, key=lambda row: row.timestamp), sessions


def _read_folder(folder: Path) -> list[SessionRow]:
    sessions: list[SessionRow] = []
    for path in sorted(folder.glob("*.json")):
        try:
            sessions += _from_weka("".join(line for _, line in _lines(path)))
        except (msgspec.DecodeError, RecursionError) as error:
            raise TraceError(f"{path} is not one of WEKA's sessions: {error}") from None
    if not sessions:
        raise TraceError(f"{folder} has no .json file with one of WEKA's sessions")
    return sessions


def _from_weka(text: str) -> list[SessionRow]:
    """Gives the session, or none if even its first prompt is too long."""
    turns, last = [], list[int]()
    for think_s, prompt, output, blocks in msgspec.json.decode(text, type=WekaSession).turns():
        keep = sum(itertools.takewhile(bool, map(operator.eq, last, blocks)))
        turns.append(SessionTurn(think_s, prompt, output, keep, blocks[keep:]))
        last = blocks
    return [SessionRow(turns)] if turns else []


def time_unit_of(requests: list[RequestRow]) -> str:
    """Finds the unit of timestamps that are dates. Others are in milliseconds, unless that is absurd."""
    first, last = requests[0].timestamp, requests[-1].timestamp
    for unit, per_second in PER_SECOND.items():
        if _DATES_S[0] <= first / per_second <= last / per_second <= _DATES_S[1]:
            return unit
    gap_ms = mean_gap(requests)
    if gap_ms and len(requests) >= _FEW_ROWS and not _LIKELY_GAPS_MS[0] <= gap_ms <= _LIKELY_GAPS_MS[1]:
        raise TraceError(
            f"if this trace's timestamps are in milliseconds, it has a request every {gap_ms / 1000:.3g} s;"
            " give their unit as --time-unit s, ms, us or ns (seconds to nanoseconds)"
        )
    return "ms"


def mean_gap(requests: list[RequestRow]) -> float:
    """Gives the mean time between two requests, in the unit of their timestamps."""
    return (requests[-1].timestamp - requests[0].timestamp) / max(1, len(requests) - 1)


def block_tokens_of(requests: list[RequestRow]) -> int:
    """Finds how many tokens an id stands for. The format does not say, but the prompts' lengths show it."""
    rows = [(row.input_length, len(row.hash_ids)) for row in requests if row.hash_ids]
    largest = min(((length - 1) // (ids - 1) for length, ids in rows if ids > 1), default=BLOCK_TOKENS)

    def rows_that_fit(size: int) -> int:
        return sum(abs(length - ids * size) < size for length, ids in rows)  # The last block may be partial.

    best = max((*_USUAL_BLOCK_TOKENS, max(1, largest)), key=rows_that_fit)
    if rows_that_fit(best) >= _MOST_ROWS * len(rows):
        return best
    if largest >= BLOCK_TOKENS:  # The ids cover only the start of each prompt.
        return BLOCK_TOKENS
    mean = max(1, round(sum(length for length, _ in rows) / sum(ids for _, ids in rows)))
    cause = f"no one size of block fits this trace's `hash_ids` and lengths, and their mean is {mean}"
    raise TraceError(f"{cause}; give --block-tokens")


def open_loop(requests: list[RequestRow], rate: float = 1.0, block_tokens: int = BLOCK_TOKENS) -> Workload:
    """Makes each request a user of its own. They arrive `rate` times as fast as they were recorded."""
    workload = []
    for row in requests:
        delay_s = (row.timestamp - requests[0].timestamp) / 1000 / rate
        turn = _turn(delay_s, chain(row.hash_ids), block_tokens, row.input_length, row.output_length)
        workload.append([replace(turn, model=row.model) if row.model else turn])
    return workload


def closed_loop(
    sessions: list[SessionRow], users: int, turns_each: int, block_tokens: int = BLOCK_TOKENS
) -> Workload:
    """Makes users who each work through recorded sessions until they have sent `turns_each` turns."""
    endless = (_turns_of(user, users, sessions, block_tokens) for user in range(users))
    return [list(itertools.islice(turns, turns_each)) for turns in endless]


def _turns_of(user: int, users: int, sessions: list[SessionRow], block_tokens: int) -> Iterator[Turn]:
    first_delay_s: float | None = user * RAMP_S / users
    for index in itertools.count(user, users):
        blocks: list[int] = []
        for row in sessions[index % len(sessions)].turns:
            blocks = blocks[: row.keep]
            blocks += chain(row.add, blocks[-1] if blocks else index)
            delay_s = min(row.think_s, MAX_THINK_S) if first_delay_s is None else first_delay_s
            first_delay_s = None
            output = min(row.output_length, MAX_ANSWER_TOKENS)
            yield _turn(delay_s, blocks, block_tokens, row.input_length, output, index + 1)


def _turn(delay_s: float, blocks: list[int], size: int, prompt: int, output: int, session: int = 0) -> Turn:
    return Turn(delay_s, blocks[: prompt // size], max(1, prompt), max(1, output), session)


def _rows(path: Path, on_torn_line: Callable[[int], object]) -> Iterator[tuple[int, str]]:
    """Yields the text of each whole row. A recorder that starts again appends its row to a torn one."""
    for number, line in _lines(path):
        for part in _ROW_START.split(line) if line.startswith(("{", "\0")) else [line]:
            text = part.strip("\0")  # A crash can leave zeros in place of a file's last bytes.
            if text.startswith("{") and text.count("{") > text.count("}"):
                on_torn_line(number)
            elif text:
                yield number, text


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open("rb") as file:
            data = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
            with io.TextIOWrapper(data, json.detect_encoding(data.peek(4)), "replace") as lines:
                yield from enumerate(map(str.strip, lines), 1)
    except (OSError, EOFError, zlib.error) as error:
        raise TraceError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
